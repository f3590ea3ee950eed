"""This package plans and writes the gfx950 matmul kernels, whose templates are in cc/kernels/gfx950/matmul.

Start at `config.py`, which chooses the tiling. `operands.py` brings the arrays into the form that the mainloop reads,
and `codegen.py` writes the source.
"""
