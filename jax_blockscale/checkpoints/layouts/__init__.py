"""This package maps between quantized arrays and the names, dtypes and configs under which checkpoints store them.

Start with entries.py, whose `Entry` is one tensor as `load` returns it. Files that `save` wrote describe themselves
(manifest.py). For other tools' safetensors files, schemes.py reads the config, pairing.py matches elements with their
scales, and readings.py infers the format. Integers in int32 words go to pack_quantized.py or qweight.py, which share
integers.py. gguf_blocks.py reads GGUF's blocks. For saving, conventions.py chooses the names and the config that other
tools expect.
"""
