"""Which rows of a ragged product meet which expert."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

SEGMENT_ALIGNMENT = 128  # a whole number of any format's blocks, and of the stages of a kernel that takes segments


class Groups(NamedTuple):
    """For each of a batch of ragged products, in int32."""

    sizes: jax.Array  # [batch, groups]
    offsets: jax.Array  # [batch]: the group that meets the first expert
    stacks: jax.Array  # [batch]: which stack of experts it takes


def group_bounds(sizes: jax.Array, offsets: jax.Array, experts: int, rows: int) -> jax.Array:
    """`[..., experts + 1]`: each expert's first row, and then the last one's end.

    A negative size counts as zero, and groups are cut off at `rows`. An expert that has no group has no rows.
    """
    count = sizes.shape[-1]
    lengths = jnp.clip(sizes, 0, rows).astype(jnp.uint32)
    lengths = jnp.concatenate([jnp.zeros_like(lengths, shape=(*sizes.shape[:-1], 1)), lengths], axis=-1)
    starts = lax.associative_scan(lambda a, b: jnp.minimum(a + b, rows), lengths, axis=lengths.ndim - 1)
    groups = jnp.clip(offsets, -experts, count)[..., None] + _along_last(experts + 1, sizes.ndim)
    return jnp.take_along_axis(starts, jnp.clip(groups, 0, count), axis=-1).astype(jnp.int32)


def is_in_a_group(bounds: jax.Array, rows: int) -> jax.Array:
    """`[..., rows]`."""
    row = _along_last(rows, bounds.ndim)
    return (bounds[..., :1] <= row) & (row < bounds[..., -1:])


def expert_of_rows(bounds: jax.Array, rows: int) -> jax.Array:
    """`[..., rows]`. A row in no group gets the first or the last."""
    row = _along_last(rows, bounds.ndim + 1)
    return jnp.sum(bounds[..., 1:-1, None] <= row, axis=-2, dtype=jnp.int32)


def _along_last(count: int, rank: int) -> jax.Array:
    return lax.broadcast_to_rank(jnp.arange(count, dtype=jnp.int32), rank)


class Segments(NamedTuple):
    """The ranges of K that each give a product of their own."""

    bounds: jax.Array  # int32 [segments + 1]

    def spans(self, k: int) -> jax.Array:
        """`[segments, 2]`: starts and ends, within `k`, in order, and rounded down to whole grains."""
        bounds = jnp.clip(self.bounds, 0, k) // SEGMENT_ALIGNMENT * SEGMENT_ALIGNMENT
        return jnp.stack([bounds[:-1], jnp.maximum(bounds[:-1], bounds[1:])], axis=-1)
