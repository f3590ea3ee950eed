"""How operands reach bfloat16 tensor cores."""

import jax
import jax.numpy as jnp

from jax_blockscale.array.bit_layouts import TILE_DEPTH
from jax_blockscale.array.packed import merge_last, pad_to, split_last
from jax_blockscale.backends.gpu.sizes import round_up
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.formats import Scale
from jax_blockscale.precision import nearest_bfloat16

GROUP_DEPTH = 128  # of K that shares a float32 scale
BFLOAT16_DECODERS = {Scale.E8M0: "MxDecoder", Scale.E4M3: "Nvfp4Decoder", Scale.FLOAT32: "UnscaledDecoder"}


def bfloat16_terms(problem: MatmulProblem) -> int:
    """Returns how many bfloat16 values add up to one plain activation. Two hold a float16, and 16 bits of a float32."""
    return 1 if problem.x_type == jnp.bfloat16 else 2


def as_bfloat16(x: jax.Array) -> jax.Array:
    """Returns the bfloat16 terms of `x`, padded to whole tiles of K. The tiles of two terms alternate."""
    x = pad_to(x, round_up(x.shape[-1], TILE_DEPTH))
    if x.dtype == jnp.bfloat16:
        return x
    high = nearest_bfloat16(x)
    terms = high, jnp.where(jnp.isfinite(x), x - high, 0)
    return merge_last(jnp.stack([split_last(term, TILE_DEPTH) for term in terms], axis=-2), 3).astype(jnp.bfloat16)
