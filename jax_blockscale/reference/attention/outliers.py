"""Finds the queries for which `compute="fp8"` is too coarse, through keys or values that they do not see.

Keys share their 8-bit scales and their mean, so a large one coarsens the rest, hidden or not. A query is *spoiled*
if its head's largest key or value is far above those in a sample that it does see. Its whole tile of queries is then
computed again without `compute`. cc/kernels/common/attention/outliers.cuh does the same on NVIDIA GPUs.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.array.packed import pad_to, split_last
from jax_blockscale.reference.attention import eight_bit
from jax_blockscale.reference.attention.attend import operands
from jax_blockscale.reference.attention.call import UNBOUNDED, Attended, Call, Options, View, key_count

TILE_QUERIES = 128  # that are computed again together
_SAMPLED_KEYS = 32  # around a query's own position
_SAMPLED_CHANNELS = 64  # of a value
_HARMLESS_NOISE = 0.025  # the standard deviation that rounding the keys may give a logit in any case
_KEY_RATIO = 2.5  # of the largest centred key, to the largest difference between two visible neighbours
_VALUE_RATIO = 512  # of the largest value to the largest visible one, which E4M3 then still holds as a normal number
_HIDING_BIAS = -16


def can_spoil(call: Call, options: Options) -> bool:
    """Returns whether keys are rounded to 8 bits together with some that a query may not see."""
    hides = any(x is not None for x in (call.bias, call.mask, call.key_segments))
    return options.is_fp8 and (hides or min(options.left, options.right) < UNBOUNDED)


def redoing_spoiled(attend: Callable[[Call, Options], Attended], call: Call, options: Options) -> Attended:
    """Returns `attend`'s results, but without 8-bit rounding in the tiles that hold a spoiled query."""
    rounded = attend(call, options)
    if not (can_spoil(call, options) and call.query.size and key_count(call, options)):
        return rounded
    options, queries = dataclasses.replace(options, is_fp8=False), call.query.shape[1]
    by_tile = split_last(pad_to(_spoiled(call, options), queries + -queries % TILE_QUERIES), TILE_QUERIES).any(axis=-1)

    def redone() -> Attended:
        is_redone, (out, log_sum_exp) = by_tile.repeat(TILE_QUERIES, axis=-1)[..., :queries].mT, attend(call, options)
        return Attended(
            jnp.where(is_redone[..., None], out, rounded.out), jnp.where(is_redone, log_sum_exp, rounded.log_sum_exp)
        )

    return lax.cond(by_tile.any(), redone, lambda: rounded)


def _spoiled(call: Call, options: Options) -> jax.Array:
    """Returns `[B, N, T]` booleans."""
    view = View.of(call, options)
    query, key, value = operands(call, options, view)
    key = pad_to(eight_bit.centred(key, view.lengths)[0].swapaxes(1, 2), key.shape[1] + key.shape[1] % 2, key.shape[-1])
    own = jnp.minimum(jnp.maximum(jnp.arange(query.shape[1])[None], view.starts), view.ends - 1)
    first = (jnp.minimum(own + _SAMPLED_KEYS // 2, view.ends) + 1 - _SAMPLED_KEYS) // 2 * 2
    samples = first[:, None, :, None] + jnp.arange(_SAMPLED_KEYS, dtype=first.dtype)[None, None, None]
    is_seen = _is_seen(call, view, samples)

    def by_query_head(x: jax.Array) -> jax.Array:
        return x.repeat(query.shape[2] // key.shape[1], axis=1)

    def head_top(rows: jax.Array) -> jax.Array:
        return by_query_head(eight_bit.row_tops(rows).max(axis=-1, keepdims=True))

    def sampled_top(rows: jax.Array, indices: jax.Array, where: jax.Array) -> jax.Array:
        tops = _at(by_query_head(eight_bit.row_tops(rows))[:, :, None], indices)
        return jnp.where(where, tops, -1).max(axis=-1)

    value = value.swapaxes(1, 2)
    key_top, value_top = head_top(key), head_top(value)
    gap = sampled_top(key[:, :, ::2] - key[:, :, 1::2], samples[..., ::2] // 2, is_seen[..., ::2] & is_seen[..., 1::2])
    visible_value = sampled_top(value[..., :_SAMPLED_CHANNELS], samples, is_seen)
    noise = jnp.linalg.norm(query, axis=-1).mT * abs(options.scale) * key_top / 127 / math.sqrt(12)
    # The comparisons are written so that a top that is not finite fails them.
    keys_suit = (noise <= _HARMLESS_NOISE) | (key_top / _KEY_RATIO - gap <= 0)
    return (view.starts < view.ends)[:, None] & ~(keys_suit & (value_top / _VALUE_RATIO - visible_value <= 0))


def _is_seen(call: Call, view: View, keys: jax.Array) -> jax.Array:
    """Returns whether each query sees its own `[B, 1, T, any]` keys."""
    is_seen = (view.starts[:, None, :, None] <= keys) & (keys < view.ends[:, None, :, None])
    if call.query_segments is not None and call.key_segments is not None:
        is_seen &= _at(call.key_segments[:, None, None], keys) == call.query_segments[:, None, :, None]
    if call.mask is not None:
        is_seen &= _at(call.mask, keys)
    return is_seen if call.bias is None else is_seen & (_at(call.bias, keys) > _HIDING_BIAS)


def _at(dense: jax.Array, keys: jax.Array) -> jax.Array:
    """Picks `keys` along the last axis of an array whose first axis repeats, and whose others broadcast."""
    sequences, heads, queries = (jnp.arange(size) for size in (len(keys), dense.shape[1], keys.shape[2]))
    lines = jnp.ix_(sequences % len(dense), heads, queries % dense.shape[2])
    return dense[*(index[..., None] for index in lines), keys.clip(0, dense.shape[3] - 1)]
