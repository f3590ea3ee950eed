"""This package has the layers that the families share. Each reads its own tensors from `Weights` as it is made.

The residual stream is float32. A layer that writes to it takes an epilogue, which adds it inside the last matmul.
"""
