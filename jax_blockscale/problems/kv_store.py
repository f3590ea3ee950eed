"""`KVStore` has a cache's arrays, and the rules for which of its tokens the cache still holds."""

import dataclasses
import functools
from typing import Self

import jax
import jax.numpy as jnp

from jax_blockscale.formats import Format
from jax_blockscale.problems.attention import KVArray
from jax_blockscale.problems.kv_pages import MAX_LENGTH, PageTable


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["lengths", "held", "keys", "values", "page_table"],
    meta_fields=["format", "capacity", "is_ring"],
)
@dataclasses.dataclass(frozen=True)
class KVStore:
    """A `KVStore` has a cache's arrays, in the layouts that `AttentionOperands` describes.

    cc/kernels/common/attention/append.cuh follows the rules of `after_append` too.

    `held[:, 0]` is the first position that a sequence holds. `held[:, 1]` is its mark, which says one of three things,
    so that an append need never look at another sequence:

    - Below the length, it is the end of the tokens that were stored. The later ones were refused.
    - At the length, it says that all were stored.
    - Above the length, it says so too, and that the position before it lies in a shared page and will be refused.

    Checkpoints hold the leaves by name and shape, which is why the third case has no leaf of its own.
    """

    lengths: jax.Array
    held: jax.Array
    keys: KVArray
    values: KVArray
    page_table: jax.Array | None
    format: Format | None
    capacity: int
    is_ring: bool

    def after_append(self, tokens: int, counts: jax.Array | None) -> Self:
        """Returns the store with the lengths that follow so many `tokens`, of which each sequence takes `counts`."""
        added = jnp.minimum(tokens if counts is None else counts.clip(0, tokens), MAX_LENGTH - self.lengths)
        lengths, first, mark = self.lengths + added, self.held[:, 0], self.held[:, 1]
        has_limit = mark > self.lengths
        limit = jnp.where(mark == self.lengths, MAX_LENGTH, mark - has_limit)
        end = jnp.minimum(lengths, jnp.minimum(limit, self._room()))
        if self.is_ring:
            first = jnp.maximum(first, end - self.capacity)
        mark = jnp.where(has_limit & (end == lengths), mark, end)
        return dataclasses.replace(self, lengths=lengths, held=jnp.stack([first, mark], axis=1))

    def slots_since(self, lengths: jax.Array, tokens: int) -> tuple[jax.Array, jax.Array]:
        """Returns the slots of each sequence's `tokens` positions from `lengths` on, and whether it holds each."""
        positions = lengths[:, None] + jnp.arange(tokens, dtype=jnp.int32)[None]
        return positions % self.capacity, (self.held[:, :1] <= positions) & (positions < self.ends[:, None])

    def held_with(self, lengths: jax.Array, page_table: jax.Array | None) -> jax.Array:
        """Returns `held` for other lengths and pages.

        Pages are taken to hold the tokens that the lengths say, unless those are known to be refused or overwritten.
        """
        new = dataclasses.replace(self, lengths=lengths, page_table=page_table)
        old_pages, pages, room = self._pages(), new._pages(), new._room()
        first, end = self.held[:, 0], jnp.where(self.ends < self.lengths, self.ends, MAX_LENGTH)
        if pages is not None and old_pages is not None:
            # A sequence with another length, and no page left of its own, has become another sequence.
            keeps_page = (pages.entries == old_pages.entries) & (pages.starts < lengths[:, None])
            is_same = (lengths == self.lengths) | keeps_page.any(axis=1)
            first = jnp.maximum(jnp.where(is_same, first, 0), pages.first_kept(old_pages, first, lengths))
            end = jnp.minimum(
                jnp.where(is_same, end, MAX_LENGTH), pages.first_refused(old_pages, self.ends, self.lengths)
            )

        mark = end = jnp.minimum(end, jnp.minimum(lengths, room))
        if self.is_ring:
            first = first.clip(end - self.capacity, end)
        if pages is not None:
            limit = pages.first_shared(end)
            mark = jnp.where((end == lengths) & (limit < room), limit + 1, end)
        return jnp.stack([first, mark], axis=1)

    @property
    def ends(self) -> jax.Array:
        """Returns the end of the positions that each sequence holds."""
        return jnp.minimum(self.held[:, 1], self.lengths)

    def _pages(self) -> PageTable | None:
        num_pages, _, page_size, _ = self.keys.shape
        return None if self.page_table is None else PageTable(self.page_table, num_pages, page_size, self.capacity)

    def _room(self) -> jax.Array:
        """Returns the length up to which each sequence has slots."""
        pages = self._pages()
        slots = jnp.full_like(self.lengths, self.capacity) if pages is None else pages.mapped_slots()
        return jnp.where(slots == self.capacity, MAX_LENGTH - 1, slots) if self.is_ring else slots
