"""What a cache holds, and which of its tokens it still has."""

import dataclasses
import functools
from typing import Self

import jax
import jax.numpy as jnp

from jax_blockscale.formats import Format
from jax_blockscale.reference.attention.call import Rows

LONGEST = 2**31 - 2**16  # lengths stop here, so that positions in a kernel's last tile stay int32


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["lengths", "held", "keys", "values", "page_table"],
    meta_fields=["format", "capacity", "is_ring"],
)
@dataclasses.dataclass(frozen=True)
class Store:
    """Its arrays are as in `Call`. cc/kernels/common/attention/append.cuh follows its rules too."""

    lengths: jax.Array
    held: jax.Array
    keys: Rows
    values: Rows
    page_table: jax.Array | None
    format: Format | None
    capacity: int
    is_ring: bool

    def resized(self, lengths: jax.Array) -> Self:
        """A sequence that has lost tokens holds no later ones."""
        first, end = self.held[:, 0], self.held[:, 1]
        end = jnp.minimum(jnp.where(end < self.lengths, end, lengths), jnp.minimum(lengths, self._room()))
        if self.is_ring:
            first = first.clip(lengths - self.capacity, lengths)
        return dataclasses.replace(self, lengths=lengths, held=jnp.stack([first, end], axis=1))

    def grown(self, tokens: int, counts: jax.Array | None) -> Self:
        """By so many `tokens`, or by the `counts` of them that each sequence takes."""
        added = jnp.minimum(tokens if counts is None else counts.clip(0, tokens), LONGEST - self.lengths)
        return self.resized(self.lengths + added)

    def _room(self) -> jax.Array:
        """The length up to which each sequence can store its tokens."""
        slots = jnp.full_like(self.lengths, self.capacity)
        if self.page_table is not None:
            pages, _, page_size, _ = self.keys.shape
            firsts = jnp.arange(self.page_table.shape[1], dtype=jnp.int32)[None] * page_size
            slots = jnp.where((self.page_table < 0) | (self.page_table >= pages), firsts, self.capacity).min(axis=1)
        return jnp.where(slots == self.capacity, LONGEST - 1, slots) if self.is_ring else slots
