"""This package finds, parses and replaces a checkpoint's files, without knowing what their tensors mean.

Start with stored.py: a `Stored` is one tensor's place in a file, and both the safetensors and GGUF readers return them.
"""
