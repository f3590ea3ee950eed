"""These types describe one call of `ragged_paged_attention`: a step that stores and attends to packed tokens.

There are T tokens in all, of B sequences. The queries have N heads, and the keys and values K.
"""

from typing import NamedTuple

import jax

from jax_blockscale.problems.attention import AttentionOutput, KVArray


class RaggedStep(NamedTuple):
    """A `RaggedStep` has the arrays of `ragged_paged_attention`. Its `AttentionOptions` are those of a paged cache.

    `keys` and `values` are the pool, as `AttentionOperands` describes a cache. The options' `capacity` is the slots in
    a row of `page_table`.
    """

    query: jax.Array  # [T, N, H]
    key: jax.Array | None  # [T, K, H], or None if the new tokens are already in the pool
    value: jax.Array | None  # [T, K, value size], or None if `key` is, or if the pool is latent
    keys: KVArray
    values: KVArray
    key_lengths: jax.Array  # [B]: each sequence's keys, the new ones included
    page_table: jax.Array  # [B, pages]
    query_starts: jax.Array  # [B + 1]: each sequence's first token, and then the end of the last one's
    sinks: jax.Array | None = None  # float32 [1, N]
    mask: jax.Array | None = None  # [T, n]: which of its sequence's first n new tokens each query sees


class RaggedResult(NamedTuple):
    """A `RaggedResult` has a step's output, which has no batch axis, and the pool with the new tokens in it."""

    output: AttentionOutput
    keys: KVArray
    values: KVArray
