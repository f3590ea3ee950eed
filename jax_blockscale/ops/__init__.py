"""This package holds the operations that users call: their checks, their JAX primitives, and their lowering.

Each operation is a folder. Its `api.py` checks the arguments and binds a primitive, and `core/primitive.py` derives
that primitive's rules. Start with `matmul/api.py`.
"""
