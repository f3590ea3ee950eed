"""Tokens on their way to their experts and back, as plain JAX. A batch is the first axis of every array."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class DispatchOutput(NamedTuple):
    rows: jax.Array  # [tokens * top_k, K]: a token for each choice, sorted by expert, and last those of no local one
    sizes: jax.Array  # [experts]
    row_indices: jax.Array  # [tokens, top_k]: each choice's row, or for no local expert, its complement


def dispatch(x: jax.Array, ids: jax.Array, offsets: jax.Array, experts: int) -> DispatchOutput:
    """`[tokens, K]` by `[tokens, top_k]` ids, of which `offsets` is the first local one."""

    def of_one(x: jax.Array, ids: jax.Array, offset: jax.Array) -> DispatchOutput:
        is_local = (ids >= offset) & ((ids - offset).astype(jnp.uint32) < experts)
        buckets = jnp.where(is_local, ids - offset, experts).ravel()
        order = jnp.argsort(buckets, stable=True).astype(jnp.int32)
        row_indices = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=jnp.int32)).reshape(ids.shape)
        sizes = jnp.zeros(experts + 1, jnp.int32).at[buckets].add(1)[:experts]
        return DispatchOutput(x[order // max(ids.shape[-1], 1)], sizes, jnp.where(is_local, row_indices, ~row_indices))

    return jax.vmap(of_one)(x, ids, offsets)


def combine(rows: jax.Array, row_indices: jax.Array, weights: jax.Array, dtype: np.dtype) -> jax.Array:
    """The sum of each token's rows times their weights, in float32."""

    def of_one(rows: jax.Array, row_indices: jax.Array, weights: jax.Array) -> jax.Array:
        terms = rows[row_indices].astype(jnp.float32) * weights.astype(jnp.float32)[..., None]
        return jnp.where(row_indices[..., None] >= 0, terms, 0).sum(axis=1).astype(dtype)

    return jax.vmap(of_one)(rows, row_indices, weights)
