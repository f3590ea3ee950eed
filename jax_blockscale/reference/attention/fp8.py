"""This module defines what `compute="fp8"` quantizes, and how.

Queries and centred keys become int8, and values and probabilities E4M3. An amax is a largest magnitude.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blockscale.array.packed import merge_last, pad_to, split_last
from jax_blockscale.formats import E4M3
from jax_blockscale.reference import elements

TILE_KEYS = 128  # the keys that share a scale
SAMPLES = 32  # the keys whose mean is subtracted. Any shift gives the same softmax, so a sample will do.
_INT8_MAX = 127
# Successive tiles scale their amax to each of these, so that a value that recurs does not always round the same way.
_VALUE_TARGETS = np.array([448, 416, 384, 352, 320, 288, 256, 240], np.float32)
_MAX_CODE, _MAX_VALUE = 120, 256  # the E4M3 code of a tile's largest probability, and its value


class QuantizedQkv(NamedTuple):
    """`QuantizedQkv` has the quantized operands. Each scale, and the shift, has a last axis of size 1."""

    query: jax.Array  # whole numbers in float32, as the key is too
    query_scale: jax.Array
    shift: jax.Array  # what a query's scores lose when the keys' mean is subtracted
    key: jax.Array
    key_scale: jax.Array
    value_codes: jax.Array
    value_scale: jax.Array


def fake_quantize_qkv(
    query: jax.Array, key: jax.Array, value: jax.Array, lengths: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the query, keys and values quantized and then dequantized to float32.

    The query and the keys gain one channel, whose product puts the keys' mean back.
    """
    q = quantize_qkv(query, key, value, lengths)
    return (
        jnp.concatenate([q.query * q.query_scale, q.shift], axis=-1),
        jnp.concatenate([q.key * q.key_scale, jnp.ones_like(key[..., :1])], axis=-1),
        elements.decode(q.value_codes, E4M3) * q.value_scale,
    )


def quantize_qkv(query: jax.Array, key: jax.Array, value: jax.Array, lengths: jax.Array) -> QuantizedQkv:
    """Quantizes float32 operands. The keys and values past `lengths` must be zero."""
    odd = 2 * jnp.arange(SAMPLES)[None] + 1
    whole, part = jnp.divmod(lengths[:, None], 2 * SAMPLES)
    samples = jnp.take_along_axis(key, (odd * whole + odd * part // (2 * SAMPLES))[..., None, None], axis=1)
    mean = samples.mean(axis=1, keepdims=True)
    centred = jnp.where((jnp.arange(key.shape[1])[None] < lengths[:, None])[..., None, None], key - mean, 0)
    shift = (query * jnp.repeat(mean, query.shape[2] // key.shape[2], axis=2)).sum(axis=-1, keepdims=True)

    query_scale = _scale(row_amax(query)[..., None], _INT8_MAX)
    phases = jnp.arange(key.shape[1])[None, :, None, None] // TILE_KEYS % len(_VALUE_TARGETS)
    key_scale = _scale(_tile_amax(centred), _INT8_MAX)
    value_scale = _scale(_tile_amax(value), jnp.asarray(_VALUE_TARGETS)[phases])
    value_codes = elements.with_sign(elements.round_magnitude(jnp.abs(value / value_scale), E4M3), value < 0, E4M3)
    query, key = jnp.round(query / query_scale), jnp.round(centred / key_scale)
    return QuantizedQkv(query, query_scale, shift, key, key_scale, value_codes, value_scale)


def exp(logits: jax.Array) -> jax.Array:
    """Returns the exponentials of the logits as an FP8 kernel approximates them.

    E4M3 codes step by eighths of a binade, so a logit's distance from its tile's max gives a code directly.
    """
    keys = logits.shape[-1]
    tiles = split_last(pad_to(logits, keys + -keys % TILE_KEYS, value=-math.inf), TILE_KEYS)
    tile_max = jnp.maximum(tiles.max(axis=-1, keepdims=True), jnp.finfo(jnp.float32).min)
    codes = jnp.maximum(_MAX_CODE + jnp.floor((tiles - tile_max) * (8 / math.log(2))), 0)
    terms = merge_last(elements.decode(codes.astype(jnp.uint8), E4M3) * (jnp.exp(tile_max) / _MAX_VALUE))
    return jnp.where(jnp.isnan(logits), jnp.nan, terms[..., :keys])


def row_amax(x: jax.Array) -> jax.Array:
    """Returns each row's largest magnitude. It is infinite for a NaN, which XLA's maximum may drop."""
    return jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x)).max(axis=-1)


def _tile_amax(x: jax.Array) -> jax.Array:
    """Returns, for each key and head, the largest magnitude in that key's tile."""
    keys = x.shape[1]
    tiles = split_last(pad_to(row_amax(x).mT, keys + -keys % TILE_KEYS), TILE_KEYS)
    return jnp.repeat(tiles.max(axis=-1), TILE_KEYS, axis=-1)[..., :keys].mT[..., None]


def _scale(amax: jax.Array, largest: jax.Array | float) -> jax.Array:
    """Returns the scale that takes `amax` to `largest`, or NaN if `amax` is not finite."""
    return lax.select(jnp.isfinite(amax), jnp.maximum(amax / largest, 2.0**-100), jnp.full_like(amax, jnp.nan))
