"""The Hopper kernels that tests build and run."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_blockscale as jbs
from jax_blockscale.array import tiling
from jax_blockscale.backends.cuda.sm90 import candidates
from jax_blockscale.backends.cuda.sm90.backend import NOMINAL_GPU
from jax_blockscale.backends.cuda.sm90.config import MAX_SPLIT_K
from jax_blockscale.backends.interface import MatmulOptions
from jax_blockscale.formats import SPECS
from jax_blockscale.ops.ending import Ending
from jax_blockscale.ops.matmul import multiply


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


def forced(config, x, w, bias=None, epilogue=None, out_dtype=jnp.bfloat16, out_format=None, out_tensor_scale=None):
    """`matmul` on this very kernel."""
    ending = Ending.checked(np.dtype(out_dtype), None, out_format, out_tensor_scale)
    return multiply(x, w, bias, epilogue, ending, MatmulOptions(implementation="sm90", config=config))


def gelu_and_residual(config, x, w, bias, residual, **options):
    return forced(config, x, w, bias, lambda y: jax.nn.gelu(y) + residual, **options)


def swiglu(config, x, w, **options):
    return forced(config, x, w, None, jbs.swiglu, **options)
