"""This module finds the queries for which outliers that they do not see make `compute="fp8"` too coarse.

Keys share their 8-bit scales and their mean, so a large one coarsens the rest, masked or not. A query fails the test if
the largest key or value in the tiles that it reads is far above those in a sample that it does see. The sample is the
keys around the query, and the first key of its segment, which trained models tend to make an outlier. A tile of queries
in which any fails is recomputed without `compute`.

cc/kernels/common/attention/outliers.cuh does the same on NVIDIA GPUs.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.array.packed import pad_to, split_last
from jax_blockscale.problems.attention import (
    UNBOUNDED,
    AttentionOperands,
    AttentionOptions,
    AttentionOutput,
    KVView,
    key_count,
)
from jax_blockscale.reference.attention import fp8
from jax_blockscale.reference.attention.attend import float_operands
from jax_blockscale.reference.attention.fp8 import TILE_KEYS

TILE_QUERIES = 128  # the queries that are recomputed together
_SAMPLED_KEYS = 32  # the keys that are sampled around a query's own position
_SAMPLED_CHANNELS = 64  # the channels that are sampled in a value
_HARMLESS_NOISE = 0.025  # the standard deviation that rounding the keys may give a logit in any case
_KEY_RATIO = 2  # the limit on the largest centred key over the largest difference between two visible neighbours
# This limits the largest value over the largest visible one, which E4M3 then still holds as a normal number.
_VALUE_RATIO = 512
_MASKING_BIAS = -16  # a bias this low counts as masking its key


def may_need_recompute(operands: AttentionOperands, options: AttentionOptions) -> bool:
    """Returns whether keys are quantized to 8 bits together with some that a query may not see."""
    is_masked = any(x is not None for x in (operands.bias, operands.mask, operands.key_segments))
    return options.is_fp8 and (is_masked or min(options.window_left, options.window_right) < UNBOUNDED)


def with_outlier_recompute(
    attend: Callable[[AttentionOperands, AttentionOptions], AttentionOutput],
    operands: AttentionOperands,
    options: AttentionOptions,
) -> AttentionOutput:
    """Returns `attend`'s output, recomputed without `compute="fp8"` in the tiles where a query fails the test."""
    in_fp8 = attend(operands, options)
    if not (may_need_recompute(operands, options) and operands.query.size and key_count(operands, options)):
        return in_fp8
    options, queries = dataclasses.replace(options, is_fp8=False), operands.query.shape[1]
    by_tile = split_last(
        pad_to(_needs_recompute(operands, options), queries + -queries % TILE_QUERIES), TILE_QUERIES
    ).any(axis=-1)

    def recomputed() -> AttentionOutput:
        is_recomputed, (out, log_sum_exp) = (
            by_tile.repeat(TILE_QUERIES, axis=-1)[..., :queries].mT,
            attend(operands, options),
        )
        return AttentionOutput(
            jnp.where(is_recomputed[..., None], out, in_fp8.out),
            jnp.where(is_recomputed, log_sum_exp, in_fp8.log_sum_exp),
        )

    return lax.cond(by_tile.any(), recomputed, lambda: in_fp8)


def _needs_recompute(operands: AttentionOperands, options: AttentionOptions) -> jax.Array:
    """Returns `[B, N, T]` booleans that are true for the queries that fail the test."""
    view = KVView.of(operands, options)
    query, key, value = float_operands(operands, options, view)
    q, keys = fp8.quantize_qkv(query, key, value, view.lengths), key.shape[1]
    samples = _samples(operands, view)
    is_seen = _is_seen(operands, view, samples)
    has_neighbour = _is_seen(operands, view, samples + 1) & (samples % TILE_KEYS != TILE_KEYS - 1)

    def by_head(rows: jax.Array) -> jax.Array:
        """Returns the largest magnitudes of `[B, S, K, H]` rows as `[B, N, S]`."""
        return fp8.row_amax(rows).mT.repeat(query.shape[2] // key.shape[2], axis=1)

    def largest_read(rows: jax.Array) -> jax.Array:
        by_tile = split_last(pad_to(by_head(rows), keys + -keys % TILE_KEYS), TILE_KEYS).max(axis=-1)
        amax = jnp.where(_tiles_read(view, keys)[:, None], by_tile[:, :, None], 0).max(axis=-1)
        return amax.repeat(TILE_QUERIES, axis=-1)[..., : query.shape[1]]

    def largest_sampled(rows: jax.Array, where: jax.Array) -> jax.Array:
        return jnp.where(where, _at(by_head(rows)[:, :, None], samples), -1).max(axis=-1)

    key_amax, value_amax = largest_read(q.key * q.key_scale), largest_read(value)
    gap = largest_sampled((q.key - jnp.roll(q.key, -1, axis=1)) * q.key_scale, is_seen & has_neighbour)
    visible_value = largest_sampled(value[..., :_SAMPLED_CHANNELS], is_seen)
    noise = jnp.linalg.norm(query, axis=-1).mT * abs(options.scale) * key_amax / 127 / math.sqrt(12)
    # The comparisons are written so that an amax that is not finite fails them.
    keys_pass = (noise <= _HARMLESS_NOISE) | (key_amax / _KEY_RATIO - gap <= 0)
    return (view.starts < view.ends)[:, None] & ~(keys_pass & (value_amax / _VALUE_RATIO - visible_value <= 0))


def _samples(operands: AttentionOperands, view: KVView) -> jax.Array:
    """Returns the indices of the `[B, 1, T, samples]` keys that each query samples, which it may or may not see."""
    own = jnp.minimum(jnp.maximum(jnp.arange(view.starts.shape[1])[None], view.starts), view.ends - 1)
    around = jnp.minimum(own + _SAMPLED_KEYS // 2, view.ends)[..., None] - 1 - jnp.arange(_SAMPLED_KEYS)[None, None]
    first = view.starts
    if (ids := operands.key_segments) is not None:
        starts = jnp.where(ids != jnp.roll(ids, 1, axis=1), jnp.arange(ids.shape[1])[None], 0)
        first = jnp.maximum(first, jnp.take_along_axis(lax.cummax(starts, axis=1), own, axis=1, mode="clip"))
    return jnp.concatenate([first[..., None], around], axis=-1)[:, None]


def _tiles_read(view: KVView, keys: int) -> jax.Array:
    """Returns `[B, tiles of queries, tiles of keys]` booleans that say which keys each tile of queries reads."""
    queries = view.ends.shape[1]
    ends = split_last(pad_to(view.ends, queries + -queries % TILE_QUERIES), TILE_QUERIES).max(axis=-1, keepdims=True)
    firsts = jnp.arange(0, keys, TILE_KEYS)[None, None]
    return (view.starts[:, ::TILE_QUERIES, None] < firsts + TILE_KEYS) & (firsts < ends)


def _is_seen(operands: AttentionOperands, view: KVView, keys: jax.Array) -> jax.Array:
    """Returns whether each query sees its own `[B, 1, T, any]` keys."""
    is_seen = (view.starts[:, None, :, None] <= keys) & (keys < view.ends[:, None, :, None])
    if operands.query_segments is not None and operands.key_segments is not None:
        is_seen &= _at(operands.key_segments[:, None, None], keys) == operands.query_segments[:, None, :, None]
    if operands.mask is not None:
        is_seen &= _at(operands.mask, keys)
    return is_seen if operands.bias is None else is_seen & (_at(operands.bias, keys) > _MASKING_BIAS)


def _at(dense: jax.Array, keys: jax.Array) -> jax.Array:
    """Picks `keys` along the last axis of an array whose first axis repeats, and whose others broadcast."""
    sequences, heads, queries = (jnp.arange(size) for size in (len(keys), dense.shape[1], keys.shape[2]))
    rows = jnp.ix_(sequences % len(dense), heads, queries % dense.shape[2])
    return dense[*(index[..., None] for index in rows), keys.clip(0, dense.shape[3] - 1)]
