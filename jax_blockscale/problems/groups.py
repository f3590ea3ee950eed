"""These types describe grouped matmuls.

In an M-grouped (*ragged*) matmul, each group of rows is multiplied by its own expert. In a K-grouped (*segmented*)
matmul, each segment of K gives its own result.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# Quantized segments start on a multiple of this: a whole number of any format's blocks and of a kernel's steps.
SEGMENT_ALIGNMENT = 128


class Groups(NamedTuple):
    """`Groups` holds the int32 arrays that assign rows to experts, for each of a batch of M-grouped matmuls."""

    sizes: jax.Array  # [batch, groups]: the number of rows in each group
    offsets: jax.Array  # [batch]: the index of the first expert's group
    stacks: jax.Array  # [batch]: the index of the stack of experts that each matmul uses


def group_bounds(sizes: jax.Array, offsets: jax.Array, experts: int, rows: int) -> jax.Array:
    """Returns `[..., experts + 1]` bounds: each expert's first row, and then the end of the last expert's rows.

    A negative size counts as zero, and groups are truncated at `rows`. An expert that has no group has no rows.
    """
    count = sizes.shape[-1]
    lengths = jnp.clip(sizes, 0, rows).astype(jnp.uint32)
    lengths = jnp.concatenate([jnp.zeros_like(lengths, shape=(*sizes.shape[:-1], 1)), lengths], axis=-1)
    starts = lax.associative_scan(lambda a, b: jnp.minimum(a + b, rows), lengths, axis=lengths.ndim - 1)
    groups = jnp.clip(offsets, -experts, count)[..., None] + _along_last(experts + 1, sizes.ndim)
    return jnp.take_along_axis(starts, jnp.clip(groups, 0, count), axis=-1).astype(jnp.int32)


def is_in_a_group(bounds: jax.Array, rows: int) -> jax.Array:
    """Returns a `[..., rows]` mask of the rows that lie within `bounds`."""
    row = _along_last(rows, bounds.ndim)
    return (bounds[..., :1] <= row) & (row < bounds[..., -1:])


def expert_of_rows(bounds: jax.Array, rows: int) -> jax.Array:
    """Returns each row's expert, as `[..., rows]`. A row in no group gets the first or the last expert."""
    row = _along_last(rows, bounds.ndim + 1)
    return jnp.sum(bounds[..., 1:-1, None] <= row, axis=-2, dtype=jnp.int32)


def aligned_bounds(bounds: jax.Array) -> jax.Array:
    """Returns the bounds of groups that start at row zero, and are each padded to a multiple of `SEGMENT_ALIGNMENT`."""
    sizes = jnp.diff(bounds)
    return jnp.cumulative_sum(sizes + -sizes % SEGMENT_ALIGNMENT, dtype=jnp.int32, include_initial=True)


def aligned_capacity(rows: int, groups: int) -> int:
    """Returns the most rows that so many `groups` of these `rows` can take under `aligned_bounds`."""
    return (rows + groups * (SEGMENT_ALIGNMENT - 1)) // SEGMENT_ALIGNMENT * SEGMENT_ALIGNMENT


def _along_last(count: int, rank: int) -> jax.Array:
    """Returns `arange(count)` along the last of `rank` axes."""
    return lax.broadcast_to_rank(jnp.arange(count, dtype=jnp.int32), rank)


class Segments(NamedTuple):
    """`Segments` holds the ranges of K that each give their own result in a K-grouped matmul."""

    bounds: jax.Array  # int32 [segments + 1]: each segment's start, and then the last one's end

    def spans(self, k: int) -> jax.Array:
        """Returns each segment's start and end, as `[segments, 2]`.

        Both are clamped to `k` and rounded down to `SEGMENT_ALIGNMENT`, and no end lies before its start.
        """
        bounds = jnp.clip(self.bounds, 0, k) // SEGMENT_ALIGNMENT * SEGMENT_ALIGNMENT
        return jnp.stack([bounds[:-1], jnp.maximum(bounds[:-1], bounds[1:])], axis=-1)
