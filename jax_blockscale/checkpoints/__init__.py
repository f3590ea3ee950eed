"""This package reads and writes checkpoints of quantized weights, in our own layout and in other tools'.

Start with load.py and save.py. `files` handles the containers (folders, safetensors, GGUF and the hub), and `layouts`
works out what the tensors in them mean. The two meet in contents.py, which lists a checkpoint from its headers and a
few small tensors, so that most errors come before any weight is read.
"""
