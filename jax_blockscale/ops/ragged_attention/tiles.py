"""This module attends for a step by loops around the attention primitive, where a back end has no kernel for all of it.

The loops run over the sequences, each one's tiles of queries, and the chunks of keys that a tile sees. Their trip
counts are traced, so the time follows the step's real lengths, and the memory is that of one tile.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.ops.attention.primitive import attention
from jax_blockscale.problems.attention import UNBOUNDED, AttentionOperands, AttentionOptions, AttentionOutput
from jax_blockscale.problems.ragged_step import RaggedStep, Sequences
from jax_blockscale.sharding import types

_TILE_QUERIES, _CHUNK_KEYS = 64, 512
_FEW_QUERIES = 2  # so few are taken one at a time, since a kernel also computes the unused rows of a tile


class _Tile(NamedTuple):
    """A `_Tile` is some consecutive new tokens of one sequence."""

    sequence: jax.Array
    offset: jax.Array  # the position of the sequence's first new token
    used: jax.Array  # the number of rows that are in use
    rows: jax.Array
    positions: jax.Array


def attend(step: RaggedStep, options: AttentionOptions) -> AttentionOutput:
    """Returns the output of a step whose new tokens are in the pool."""
    sequences, (tokens, heads, _) = Sequences.of(step, options), step.query.shape
    is_poisoned = sequences.is_poisoned[:, None]
    output = AttentionOutput(
        jnp.full((tokens, heads, options.value_size), jnp.where(is_poisoned[..., None], jnp.nan, 0), jnp.float32),
        jnp.full((tokens, heads), jnp.where(is_poisoned, jnp.nan, -jnp.inf), jnp.float32),
    )
    is_few = sequences.counts <= _FEW_QUERIES
    output = _with_tiles(output, step, options, sequences._replace(counts=sequences.counts * is_few), 1)
    if tokens > _FEW_QUERIES:
        others = sequences._replace(counts=sequences.counts * ~is_few)
        output = _with_tiles(output, step, options, others, min(tokens, _TILE_QUERIES))
    return output._replace(out=output.out.astype(step.query.dtype))


def _with_tiles(
    output: AttentionOutput, step: RaggedStep, options: AttentionOptions, sequences: Sequences, size: int
) -> AttentionOutput:
    """Returns the output with the rows of these sequences, computed in tiles of `size` queries."""
    tiles = (sequences.counts + size - 1) // size
    ends, within = jnp.cumsum(tiles, dtype=jnp.int32), jnp.arange(size, dtype=jnp.int32)

    def with_tile(index: jax.Array, output: AttentionOutput) -> AttentionOutput:
        i = jnp.searchsorted(ends, index, side="right")
        first, offset = (index - ends[i] + tiles[i]) * size, sequences.offsets[i]
        count = jnp.minimum(sequences.counts[i] - first, size)
        rows = jnp.where(within < count, sequences.starts[i] + first + within, len(step.query))
        own = _attend_tile(step, options, _Tile(i, offset, count, rows, offset + first + within))
        return AttentionOutput._make(old.at[rows].set(new, mode="drop") for old, new in zip(output, own, strict=True))

    result: AttentionOutput = _loop(ends[-1], with_tile, output)
    return result


def _attend_tile(step: RaggedStep, options: AttentionOptions, tile: _Tile) -> AttentionOutput:
    """Merges the tile's results for each chunk of keys, as an online softmax does. The sinks start it."""
    query = step.query.at[tile.rows].get(mode="clip").astype(jnp.float32)  # so that the partial results are float32
    first, end = jnp.maximum(tile.positions[0] - options.window_left, 0), tile.positions[0] + tile.used
    size = min(_CHUNK_KEYS, options.capacity or _CHUNK_KEYS, options.window_left + len(query))

    def merged(chunk: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        out, total, row_max = state
        keys = first + chunk * size + jnp.arange(size, dtype=jnp.int32)
        own = _attend_chunk(step, options, tile, query, keys, end - keys[0])
        new_max = jnp.maximum(row_max, own.log_sum_exp)
        rescale, weight = jnp.exp(row_max - new_max), jnp.exp(own.log_sum_exp - new_max)
        return out * rescale[..., None] + own.out * weight[..., None], total * rescale + weight, new_max

    sinks = jnp.full(query.shape[:2], -jnp.inf if step.sinks is None else step.sinks, jnp.float32)
    row_max = jnp.maximum(sinks, jnp.finfo(jnp.float32).min)
    state = jnp.zeros((*sinks.shape, options.value_size), jnp.float32), jnp.exp(sinks - row_max), row_max
    out, total, row_max = _loop((end - first + size - 1) // size, merged, state)
    return AttentionOutput(out / jnp.where(total == 0, 1, total)[..., None], jnp.log(total) + row_max)


def _attend_chunk(
    step: RaggedStep, options: AttentionOptions, tile: _Tile, query: jax.Array, keys: jax.Array, count: jax.Array
) -> AttentionOutput:
    """Attends to the first `count` of the positions `keys`.

    The primitive is shown each KV head as a sequence, and each row of the pool as a page. So a chunk can start at any
    key, and nothing is copied.
    """
    (pages, kv_heads, page_size, _), (queries, heads, size) = step.keys.shape, query.shape
    page = step.page_table.at[tile.sequence, keys // page_size].get(mode="clip").clip(0, pages - 1)
    rows = (page[None] * kv_heads + jnp.arange(kv_heads, dtype=jnp.int32)[:, None]) * page_size + keys[None] % page_size
    # Where XLA reads a bfloat16 pool on a CPU, jax 0.10 would otherwise widen all of it ahead of the loops.
    pool, rows = lax.optimization_barrier(((step.keys, step.values), rows))
    key, value = jax.tree.map(lambda leaf: leaf.reshape(-1, 1, 1, *leaf.shape[3:]), pool)
    operands = AttentionOperands(
        query.reshape(queries, kv_heads, -1, size).swapaxes(0, 1),
        key,
        value,
        mask=_is_visible(step, options, tile, keys)[None, None],
        query_lengths=jnp.full(kv_heads, tile.used),
        key_lengths=jnp.full(kv_heads, jnp.minimum(count, len(keys))),
        page_table=rows,
        held=jnp.tile(jnp.int32([[0, len(keys)]]), (kv_heads, 1)),
    )
    masked = dataclasses.replace(
        options, window_left=UNBOUNDED, window_right=UNBOUNDED, capacity=len(keys), is_ragged=False
    )
    output = attention(*operands, options=masked)
    return AttentionOutput._make(x.swapaxes(0, 1).reshape(queries, heads, *x.shape[3:]) for x in output)


def _is_visible(step: RaggedStep, options: AttentionOptions, tile: _Tile, keys: jax.Array) -> jax.Array:
    """Returns `[queries, keys]` booleans that are true where a query sees a key."""
    behind = tile.positions[:, None] - keys[None]
    visible = (behind >= 0) & (behind <= options.window_left)
    if step.mask is None:
        return visible
    new = keys[None] - tile.offset
    is_covered = (new >= 0) & (new < step.mask.shape[1])
    return visible & (step.mask.at[tile.rows[:, None], new].get(mode="clip") | ~is_covered)


def _loop(count: jax.Array, body: Callable[[jax.Array, Any], Any], state: Any) -> Any:
    """Runs `fori_loop`. In `shard_map`, a state must vary from the start as the step's arrays do."""
    state = jax.tree.map(lambda x: types.varying_over(x, types.varying_axes(count)), state)
    return lax.fori_loop(jnp.zeros_like(count), count, body, state)
