"""This package checks and times the kernels on a user's own machine, for `jax-blockscale selftest`.

Start with checks.py, which compares each operation with the float64 answer from oracle.py. timing.py times a few
matmuls, and worker.py runs both kinds of task in a child process.
"""
