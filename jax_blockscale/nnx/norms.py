"""Applies Flax's `WeightNorm` and `SpectralNorm` to a kernel once, before it is quantized.

Those wrappers rewrite a kernel in every call, which they cannot do to a frozen one.
"""

from flax import nnx
from flax.typing import PathParts

Norm = nnx.WeightNorm | nnx.SpectralNorm


def apply_permanently(norm: Norm, path: PathParts, kernel: nnx.Variable) -> None:
    """Normalizes the kernel at `path` in the wrapped layer, as the next call would, and makes `norm` forget it."""
    if isinstance(norm, nnx.WeightNorm):
        norm._weightnorm_inplace(path, kernel)
        norm.variable_filter = nnx.All(norm.variable_filter, nnx.Not(nnx.filterlib.PathIn(path)))
        if norm.scales:
            norm.scales.pop(path, None)
    elif isinstance(kernel, nnx.Param):
        norm._spectral_normalize_inplace(path, kernel, update_stats=False)
        for name in ("u", "sigma"):
            norm.batch_stats.pop((*path, name), None)
