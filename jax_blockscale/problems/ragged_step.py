"""These types describe one call of `ragged_paged_attention`: a step that stores and attends to packed tokens.

There are T tokens in all, of B sequences. The queries have N heads, and the keys and values K.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.problems.attention import AttentionOptions, AttentionOutput, KVArray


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


class Sequences(NamedTuple):
    """`Sequences` says which of a step's sequences are valid, and which rows are theirs.

    A sequence is ordered if its offsets ascend within the tokens. It is valid if it is ordered, starts after the rows
    of the ordered sequences before it, has as many keys as queries or more, and has a page of the pool for each key
    that a query may see. Only valid sequences store and attend, and no others' page numbers are used.
    """

    starts: jax.Array  # [B]: each sequence's first row
    counts: jax.Array  # [B]: its rows, or 0 if it is not valid
    offsets: jax.Array  # [B]: the position of its first new token
    is_poisoned: jax.Array  # [T]: the row gives NaN, and not zeros, unless a valid sequence has it

    @classmethod
    def of(cls, step: RaggedStep, options: AttentionOptions) -> "Sequences":
        tokens, (pages, _, page_size, _) = len(step.query), step.keys.shape
        starts, ends, lengths = step.query_starts[:-1], step.query_starts[1:], step.key_lengths
        is_ordered = (starts >= 0) & (starts <= ends) & (ends <= tokens)
        counts = jnp.where(is_ordered, ends - starts, 0)
        reach = lax.cummax(jnp.pad(jnp.where(counts > 0, ends, 0), (1, 0)))[:-1]
        is_valid = (starts >= reach) & (counts <= lengths) & (lengths <= step.page_table.shape[1] * page_size)

        offsets = jnp.where(is_valid, lengths - counts, 0)
        slots = jnp.arange(step.page_table.shape[1], dtype=jnp.int32)[None] * page_size
        is_needed = (slots + page_size > offsets[:, None] - options.window_left) & (slots < lengths[:, None])
        is_valid &= ~(is_needed & ((step.page_table < 0) | (step.page_table >= pages))).any(axis=1)

        rows = jnp.arange(tokens, dtype=jnp.int32)
        is_poisoned = (rows < step.query_starts.max()) & ~(is_ordered[0] & (rows < starts[0]))
        return cls(starts, jnp.where(is_valid, counts, 0), offsets, is_poisoned)

    def by_row(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns each row's sequence, its position in that sequence, and whether it has a valid sequence at all."""
        rows, indices = (jnp.arange(len(x), dtype=jnp.int32) for x in (self.is_poisoned, self.starts))
        firsts = jnp.where(self.counts > 0, self.starts, len(rows))
        owners = lax.cummax(jnp.zeros_like(rows).at[firsts].set(indices, mode="drop"))
        within = rows - self.starts[owners]
        return owners, self.offsets[owners] + within, (within >= 0) & (within < self.counts[owners])
