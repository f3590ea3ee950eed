"""This package is the CPU back end, which calls the precompiled kernels of cc/cpu. Start at `backend.py`."""
