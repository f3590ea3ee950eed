"""This module defines MoE routing in plain JAX: `dispatch` sorts tokens by expert, and `combine` sums the results.

Every array has a batch axis first, which the shapes in this file leave out.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class DispatchOutput(NamedTuple):
    """A `DispatchOutput` holds the tokens sorted by expert, and where each token's copies went."""

    rows: jax.Array  # [tokens * top_k, K]: a token for each choice, sorted by expert; non-local choices come last
    sizes: jax.Array  # [experts]: the number of rows that each local expert has
    row_indices: jax.Array  # [tokens, top_k]: each choice's row, bitwise complemented if its expert is not local


@dataclasses.dataclass(frozen=True)
class TopK:
    """A `TopK` turns a router's logits into each token's ids and weights, as `Router` describes."""

    count: int
    normalizes: bool

    def __call__(self, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        chosen, ids = jax.lax.top_k(logits, self.count)
        if self.normalizes:
            return ids, jax.nn.softmax(chosen)
        return ids, jnp.take_along_axis(jax.nn.softmax(logits), ids, axis=-1)


def dispatch(x: jax.Array, ids: jax.Array, offsets: jax.Array, experts: int) -> DispatchOutput:
    """Copies each token of `x`, `[tokens, K]`, once for each of its `ids`, `[tokens, top_k]`, and sorts by expert.

    The local experts are the `experts` ids that start at `offsets`.
    """

    def unbatched(x: jax.Array, ids: jax.Array, offset: jax.Array) -> DispatchOutput:
        is_local = (ids >= offset) & ((ids - offset).astype(jnp.uint32) < experts)
        buckets = jnp.where(is_local, ids - offset, experts).ravel()
        order = jnp.argsort(buckets, stable=True).astype(jnp.int32)
        row_indices = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=jnp.int32)).reshape(ids.shape)
        sizes = jnp.zeros(experts + 1, jnp.int32).at[buckets].add(1)[:experts]
        return DispatchOutput(x[order // max(ids.shape[-1], 1)], sizes, jnp.where(is_local, row_indices, ~row_indices))

    return jax.vmap(unbatched)(x, ids, offsets)


def combine(rows: jax.Array, row_indices: jax.Array, weights: jax.Array, dtype: np.dtype) -> jax.Array:
    """Returns the sum of each token's rows times their weights, computed in float32 and cast to `dtype`."""

    def unbatched(rows: jax.Array, row_indices: jax.Array, weights: jax.Array) -> jax.Array:
        terms = rows[row_indices].astype(jnp.float32) * weights.astype(jnp.float32)[..., None]
        return jnp.where(row_indices[..., None] >= 0, terms, 0).sum(axis=1).astype(dtype)

    return jax.vmap(unbatched)(rows, row_indices, weights)
