"""The Hopper kernels that tests build and run."""

from jax_blockscale.array import tiling
from jax_blockscale.backends.cuda.sm90 import candidates
from jax_blockscale.backends.cuda.sm90.backend import NOMINAL_GPU
from jax_blockscale.backends.cuda.sm90.config import MAX_SPLIT_K
from jax_blockscale.formats import SPECS


def name(shape):
    return f"{shape.tokens}x{shape.channels}-k{shape.k_groups}"


def schedules(format, shape):
    """Every scheduler and writer for `shape`. The shapes take the larger splits in turn."""
    larger_split = 3 + candidates.SHAPES.index(shape) % (MAX_SPLIT_K - 2)
    options = [(1, False, False), (2, False, False), (larger_split, False, False)]
    if shape.k_groups == 1:
        options += [(1, True, False), (1, True, True)]
    fitted = (
        candidates.schedule(shape, *o, tiling.tile_bytes(SPECS[format]), NOMINAL_GPU.shared_bytes) for o in options
    )
    return [config for config in fitted if config is not None]
