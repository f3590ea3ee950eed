"""This module changes which tokens and pages a cache's sequences have, for `KVCache.replace` and `copy_pages`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_blockscale.ops.core.per_shard import per_shard
from jax_blockscale.ops.kv_cache.scatter import write_tokens
from jax_blockscale.problems.attention import KVArray
from jax_blockscale.problems.kv_store import KVStore
from jax_blockscale.sharding import types
from jax_blockscale.sharding.axes import Axes
from jax_blockscale.sharding.shards import Shards


@jax.jit
def held_with(store: KVStore, lengths: jax.Array, page_table: jax.Array | None) -> jax.Array:
    """Returns `KVStore.held_with`, sharded as `store.held` is."""
    if page_table is None:
        return store.held_with(lengths, None)
    # Any sequence may share a page with any other, so every device needs the whole batch.
    own: dict[str, Any] = {name: types.gathered(getattr(store, name)) for name in ("lengths", "held", "page_table")}
    held = dataclasses.replace(store, **own).held_with(types.gathered(lengths), types.gathered(page_table))
    return types.sharded_as(held, jax.typeof(store.held))


@jax.jit
def copy_pages(pools: tuple[KVArray, KVArray], sources: jax.Array, targets: jax.Array) -> tuple[KVArray, KVArray]:
    """Returns the keys and values with the pages `sources` copied over `targets`. The heads may be sharded."""

    def copied(leaf: jax.Array) -> jax.Array:
        operands, names = (leaf, sources, targets), f"_ g{' _' * (leaf.ndim - 2)}"
        return per_shard(_copy, operands, leaf, Axes.of((operands, (names, "_", "_")), (leaf, names), "g"))

    return jax.tree.map(copied, pools) if sources.size and pools[0].size else pools


def _copy(_: Shards, leaf: jax.Array, sources: jax.Array, targets: jax.Array) -> jax.Array:
    pages, page_size, pairs = len(leaf), leaf.shape[2], jnp.arange(len(targets), dtype=jnp.int32)
    targets = jnp.where((jnp.minimum(sources, targets) >= 0) & (jnp.maximum(sources, targets) < pages), targets, pages)
    # A scatter does not say which of two writes to one place wins, and each leaf could choose another.
    last_pairs = jnp.zeros(pages + 1, jnp.int32).at[targets].max(pairs)
    targets = jnp.where(last_pairs[targets] == pairs, targets, pages)
    places = jnp.broadcast_arrays(targets[:, None], jnp.arange(page_size, dtype=jnp.int32)[None])
    return write_tokens(leaf, leaf[sources.clip(0, pages - 1)].swapaxes(1, 2), *places)
