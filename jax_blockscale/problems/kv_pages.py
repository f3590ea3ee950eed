"""`PageTable` works out where each sequence of a paged cache has room, and what its pages hold.

Position p of a sequence lies in slot `p % capacity`, and each column of the table maps a range of slots to a page. No
step here compares sequences with each other: entries that name one page meet in an array with an element for each page.
"""

import dataclasses

import jax
import jax.numpy as jnp

MAX_LENGTH = 2**31 - 2**16  # lengths stop here, so that positions in a kernel's last tile stay int32


@dataclasses.dataclass(frozen=True)
class PageTable:
    """A `PageTable` is a `[batch, columns]` array of page numbers, with the sizes that give it its meaning."""

    entries: jax.Array
    num_pages: int
    page_size: int
    capacity: int

    @property
    def starts(self) -> jax.Array:
        """Returns each column's first slot, as `[1, columns]`."""
        return jnp.arange(self.entries.shape[1], dtype=jnp.int32)[None] * self.page_size

    @property
    def widths(self) -> jax.Array:
        """Returns each column's number of slots, as `[1, columns]`. The capacity may end inside the last page."""
        return jnp.minimum(self.capacity - self.starts, self.page_size)

    @property
    def is_mapped(self) -> jax.Array:
        return (self.entries >= 0) & (self.entries < self.num_pages)

    def mapped_slots(self) -> jax.Array:
        """Returns each sequence's number of slots before its first entry that is not in the pool."""
        return jnp.where(self.is_mapped, self.capacity, self.starts).min(axis=1)

    def first_shared(self, ends: jax.Array) -> jax.Array:
        """Returns the first position, from each sequence's end on, whose slot it must leave to another entry.

        One of the entries that name a page owns it: that with the most tokens in it, or else the nearest to reaching
        it, or else the first. Only the owner writes to the page, and only past the tokens that the others have in it.
        """
        filled = jnp.minimum(ends[:, None] - self.starts, self.widths)  # negative in pages that lie ahead
        order = -jnp.arange(self.entries.size, dtype=jnp.int32).reshape(self.entries.shape)
        is_fullest = filled == self._largest(filled, self)
        is_owner = order == self._largest(jnp.where(is_fullest, order, -MAX_LENGTH), self)
        of_others = self._largest(jnp.where(is_owner, 0, filled), self)
        shared_slots = jnp.where(is_owner, jnp.minimum(of_others, self.widths), self.widths)
        return self._next_position(ends[:, None], jnp.where(self.is_mapped, shared_slots, 0))

    def first_kept(self, old: "PageTable", old_firsts: jax.Array, lengths: jax.Array) -> jax.Array:
        """Returns each ring's first position after those that were overwritten in the pages that it has been given."""
        last = jnp.minimum(self._largest(old_firsts[:, None], old).clip(0), lengths[:, None]) - 1
        last -= jnp.maximum((last - self.starts) % self.capacity - (self.widths - 1), 0)  # back into each column
        return jnp.where(self.entries == old.entries, 0, last + 1).max(axis=1).clip(0)

    def first_refused(self, old: "PageTable", old_ends: jax.Array, old_lengths: jax.Array) -> jax.Array:
        """Returns each sequence's first position that was appended to one of its pages, but not stored."""
        was_refused = self._largest(old_lengths[:, None] - old_ends[:, None], old) > 0
        return self._next_position(self._largest(old_ends[:, None], old).clip(0), was_refused * self.widths)

    def _largest(self, values: jax.Array, table: "PageTable") -> jax.Array:
        """Returns for each entry the largest of `values` among `table`'s entries for its page, or else -LONGEST."""
        pages = jnp.where(table.is_mapped, table.entries, self.num_pages)
        by_page = (
            jnp.full(self.num_pages + 1, -MAX_LENGTH, jnp.int32).at[pages].max(jnp.broadcast_to(values, pages.shape))
        )
        return jnp.where(self.is_mapped, by_page[self.entries.clip(0, self.num_pages)], -MAX_LENGTH)

    def _next_position(self, positions: jax.Array, slots: jax.Array) -> jax.Array:
        """Returns each sequence's first position, from `positions` on, in the first so many `slots` of a column."""
        offsets = (positions - self.starts) % self.capacity
        distances = jnp.where(offsets < slots, 0, jnp.minimum(self.capacity - offsets, MAX_LENGTH - positions))
        return jnp.where(slots > 0, positions + distances, MAX_LENGTH).min(axis=1)
