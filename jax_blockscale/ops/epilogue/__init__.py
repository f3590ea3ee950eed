"""This package runs epilogues: the functions that users apply to a matmul's result, and the final cast or quantize.

Start with `run.py`, which fuses an epilogue into the kernel that computes its input. `jax_blockscale.fusion` does
the tracing and the splitting.
"""
