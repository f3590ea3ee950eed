"""An axis is padded in storage at its end, or, if it is sharded, at the end of each shard."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp


class ShardPadding(NamedTuple):
    """A `ShardPadding` says that an axis is stored as equal shards, each padded to a multiple of `multiple`.

    The number of shards follows from the stored size, so that a shard knows its own size inside `shard_map`.
    """

    multiple: int
    shard_size: int | None = None  # a shard's size before padding; None where nothing is padded

    @classmethod
    def of(cls, size: int, multiple: int, num_shards: int = 1) -> ShardPadding:
        return cls(multiple, size // num_shards if size // num_shards % multiple else None)

    def max_shards(self, size: int) -> int:
        """Returns a number that the count of shards must divide, for an axis of `size` that keeps this padding."""
        return size // (self.shard_size or self.multiple)

    def num_shards(self, size: int) -> int:
        """Returns the number of separately padded shards in an axis of `size`."""
        return 1 if self.shard_size is None else size // self.shard_size


def resize_shards(x: jax.Array, axis: int, num_shards: int, size: int) -> jax.Array:
    """Truncates or zero-pads each of the `num_shards` shards along `axis` to `size`."""
    axis %= x.ndim
    if x.shape[axis] == num_shards * size:
        return x
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    shards = x.reshape(*before, num_shards, x.shape[axis] // num_shards, *after)
    widths = [(0, size - old if each == axis + 1 else 0, 0) for each, old in enumerate(shards.shape)]
    return jax.lax.pad(shards, jnp.zeros((), x.dtype), widths).reshape(*before, num_shards * size, *after)
