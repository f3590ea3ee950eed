"""How an axis is padded in storage: at its end, or if it is sharded, at the end of each shard."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Parts(NamedTuple):
    """An axis is stored as equal parts, each padded to a multiple of `grain`.

    How many there are follows from the storage, so that a shard knows its own size inside `shard_map`.
    """

    grain: int
    size: int | None = None  # of a part, before padding; None where nothing is padded

    @classmethod
    def of(cls, size: int, grain: int, count: int = 1) -> Parts:
        return cls(grain, size // count if size // count % grain else None)

    def pieces(self, size: int) -> int:
        """An axis of `size` may be cut into any number of shards that divides this."""
        return size // (self.size or self.grain)

    def count(self, size: int) -> int:
        return 1 if self.size is None else size // self.size


def resize_parts(x: jax.Array, axis: int, count: int, size: int) -> jax.Array:
    """Cuts off each of `count` parts along `axis` at `size`, or pads it to that with zeros."""
    axis %= x.ndim
    if x.shape[axis] == count * size:
        return x
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    parts = x.reshape(*before, count, x.shape[axis] // count, *after)
    widths = [(0, size - old if each == axis + 1 else 0, 0) for each, old in enumerate(parts.shape)]
    return jax.lax.pad(parts, jnp.zeros((), x.dtype), widths).reshape(*before, count * size, *after)
