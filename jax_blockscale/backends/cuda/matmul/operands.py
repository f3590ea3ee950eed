"""How operands reach bfloat16 tensor cores."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.array.layouts import TILE_DEPTH
from jax_blockscale.array.packed import merge_last, pad_to, split_last
from jax_blockscale.backends.cuda.sizes import round_up
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.formats import Scale

GROUP_DEPTH = 128  # of K that shares a float32 scale
BFLOAT16_DECODERS = {Scale.E8M0: "MxDecoder", Scale.E4M3: "Nvfp4Decoder", Scale.FLOAT32: "UnscaledDecoder"}

_BFLOAT16_MAX = float(jnp.finfo(jnp.bfloat16).max)


def bfloat16_terms(problem: MatmulProblem, keeps_bits: bool) -> int:
    """How many add up to one activation."""
    return 2 if keeps_bits and problem.x_type != jnp.bfloat16 else 1


def as_bfloat16(x: jax.Array, terms: int) -> jax.Array:
    """Padded to whole tiles. Two terms hold 16 bits of each value, and their tiles alternate."""
    x = pad_to(x, round_up(x.shape[-1], TILE_DEPTH))
    if x.dtype == jnp.bfloat16:
        return x
    x = x.astype(jnp.float32)
    is_finite = jnp.isfinite(x)
    # Unlike a pair of casts, XLA never removes this rounding.
    high = lax.reduce_precision(jnp.where(is_finite, jnp.clip(x, -_BFLOAT16_MAX, _BFLOAT16_MAX), x), 8, 7)
    parts = [high, jnp.where(is_finite, x - high, 0)][:terms]
    return merge_last(jnp.stack([split_last(part, TILE_DEPTH) for part in parts], axis=-2), 3).astype(jnp.bfloat16)
