"""This package is the back end for every NVIDIA GPU from Ampere on. Start at `backend.py`.

The `sm100` and `sm120` back ends build on it.
"""
