"""This package plans the B200's matmul of two quantized operands, whose kernel is in cc/kernels/sm100/matmul.

Start at `config.py` for a kernel's shape. `heuristics.py` chooses one, and `codegen.py` writes its source.
"""
