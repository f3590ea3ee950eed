"""How an axis is padded in storage: at its end, or if it is sharded, at the end of each shard."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp


class ShardPadding(NamedTuple):
    """An axis is stored as equal parts, each padded to a multiple of `multiple`.

    How many there are follows from the storage, so that a shard knows its own size inside `shard_map`.
    """

    multiple: int
    shard_size: int | None = None  # of a part, before padding; None where nothing is padded

    @classmethod
    def of(cls, size: int, multiple: int, num_shards: int = 1) -> ShardPadding:
        return cls(multiple, size // num_shards if size // num_shards % multiple else None)

    def max_shards(self, size: int) -> int:
        """An axis of `size` may be cut into any number of shards that divides this."""
        return size // (self.shard_size or self.multiple)

    def num_shards(self, size: int) -> int:
        return 1 if self.shard_size is None else size // self.shard_size


def resize_shards(x: jax.Array, axis: int, num_shards: int, size: int) -> jax.Array:
    """Cuts off each of `num_shards` parts along `axis` at `size`, or pads it to that with zeros."""
    axis %= x.ndim
    if x.shape[axis] == num_shards * size:
        return x
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    shards = x.reshape(*before, num_shards, x.shape[axis] // num_shards, *after)
    widths = [(0, size - old if each == axis + 1 else 0, 0) for each, old in enumerate(shards.shape)]
    return jax.lax.pad(shards, jnp.zeros((), x.dtype), widths).reshape(*before, num_shards * size, *after)
