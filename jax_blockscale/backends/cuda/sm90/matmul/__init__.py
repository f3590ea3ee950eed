"""This package plans and writes Hopper's matmul kernel, whose templates are in cc/kernels/sm90/matmul.

Start at `config.py`, which defines a kernel's compile-time choices. A matmul then goes through these in order:

- `dequant_to_fp8.py` decides whether to decode an MX weight in a kernel of its own.
- `formats.py` says which tensor cores and decoder the operands' formats need.
- `candidates.py` lists the configurations that could run it, and `cost.py` picks one.
- `epilogue.py` fits the epilogue into that configuration.
- `operands.py` brings the arrays into the form that the kernel reads.
- `codegen.py` writes the kernel's source.
"""
