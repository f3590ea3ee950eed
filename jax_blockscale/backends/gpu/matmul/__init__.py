"""This package has the parts of planning a GPU matmul that several back ends share.

Start at `config.py`, which defines the tiling and its terms. `operands.py` describes the operands' formats,
`epilogue.py` chooses the epilogue's readers and writers, and `codegen.py` writes the C++.
"""
