"""This package writes an epilogue's operands and results as C++, for fused and standalone kernels alike.

Start at `views.py`, which works out how each array is addressed. `operands.py` declares the arrays, and `apply.py`
writes the standalone kernel.
"""
