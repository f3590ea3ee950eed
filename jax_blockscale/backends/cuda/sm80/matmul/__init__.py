"""This package plans the `mma.sync` matmul, whose kernel is in cc/kernels/sm80/matmul.

Start at `config.py` for a kernel's shape. `candidates.py` lists the shapes, `cost.py` picks one, `epilogue.py` fits the
epilogue to it, and `codegen.py` writes its source.
"""
