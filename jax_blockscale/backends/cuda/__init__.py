"""This package holds the NVIDIA back ends, with a folder for each architecture.

Start at `backend.py`, their base class. `compiler.py` runs NVRTC, `device.py` describes the GPU, and `attention/` has
the attention planning that they share.
"""
