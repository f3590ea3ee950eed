"""These types describe an attention call: its operands, its options, which keys each query sees, and where they lie.

There are B sequences of T queries with N heads, and S keys with K heads. A head has H channels. Under GQA, each group
of N / K query heads shares one KV head.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.precision import Precision

KVArray = jax.Array | QuantizedArray  # keys or values, plain or quantized along their channels

# A window this wide masks nothing, and adding it to a position does not overflow.
UNBOUNDED = 2**30 - 1
ROW_MULTIPLE = 32  # a cache pads each head to a multiple of this many channels, which kernels read as they are


@dataclasses.dataclass(frozen=True)
class AttentionOptions:
    """`AttentionOptions` has the static arguments of an attention call."""

    scale: float
    window_left: int = UNBOUNDED  # the keys that a query sees before its own position
    window_right: int = UNBOUNDED  # the keys that it sees after that position: 0 is causal
    soft_cap: float | None = None
    is_fp8: bool = False
    capacity: int | None = None  # set only for a cache, whose queries are its sequences' last tokens
    implementation: str | None = None
    precision: Precision = Precision.DEFAULT
    value_size: int = dataclasses.field(kw_only=True)  # the channels of a value, and so of the result
    # The values are also the keys' first channels, and `AttentionOperands.key` has only the channels after those.
    is_latent: bool = False
    is_ragged: bool = False  # the call is a `RaggedStep`, whose pages are no ring even under a window

    @property
    def is_cache(self) -> bool:
        return self.capacity is not None

    @property
    def is_ring(self) -> bool:
        """Returns whether the keys are in a cache with a sliding window, which reuses its oldest slots."""
        return self.is_cache and not self.is_ragged and self.window_left != UNBOUNDED


class AttentionOperands(NamedTuple):
    """`AttentionOperands` has the arrays of `dot_product_attention` and of `KVCache.attend` alike.

    `key`, `value`, `bias`, `mask` and `sinks` may have fewer than B entries, and then repeat. A cache's keys and values
    are `[pages, K, page size, H or more]`. Without a page table, each sequence has one page.
    """

    query: jax.Array  # [B, T, N, H]
    key: KVArray  # [B, S, K, H]
    value: KVArray  # [B, S, K, value size]
    bias: jax.Array | None = None  # [B, N, T, S], where any may be 1
    mask: jax.Array | None = None
    sinks: jax.Array | None = None  # float32 [B, N]
    query_segments: jax.Array | None = None  # [B, T]
    key_segments: jax.Array | None = None  # [B, S]
    query_lengths: jax.Array | None = None  # [B]
    key_lengths: jax.Array | None = None
    page_table: jax.Array | None = None  # [B, pages]
    held: jax.Array | None = None  # [B, 2]: the positions that a cache still holds, as `KVStore` defines


class AttentionOutput(NamedTuple):
    """`AttentionOutput` has attention's result, and the logarithm of each softmax's denominator."""

    out: jax.Array  # [B, T, N, value size], of the query's dtype
    log_sum_exp: jax.Array  # float32 [B, T, N]


class AttentionBackward(NamedTuple):
    """An `AttentionBackward` asks for some gradients of an attention call, whose options are not `is_fp8`."""

    operands: AttentionOperands
    options: AttentionOptions
    cotangent: jax.Array  # the cotangent of the result
    wanted: tuple[str, ...]  # the names of the operands whose gradients to compute, none of which is quantized


def key_count(operands: AttentionOperands, options: AttentionOptions) -> int:
    """Returns S, which for a cache is its capacity."""
    return operands.key.shape[1] if options.capacity is None else options.capacity


def kv_heads(operands: AttentionOperands, options: AttentionOptions) -> int:
    return operands.key.shape[1 if options.is_cache else 2]


def locate(page_table: jax.Array | None, slots: jax.Array, pages: int, page_size: int) -> tuple[jax.Array, jax.Array]:
    """Returns the page of each of a batch's `[B, any]` slots, and the slot's place in that page."""
    if page_table is None:
        return jnp.broadcast_to(jnp.arange(len(slots))[:, None] % pages, slots.shape), slots
    return jnp.take_along_axis(page_table, slots // page_size, axis=1, mode="clip"), slots % page_size


class KVView(NamedTuple):
    """A `KVView` lists each sequence's S keys in order, from the oldest that there is room for.

    The view resolves windows, lengths, rings and pages into plain indices, for the reference and the CPU kernel.
    """

    pages: jax.Array  # [B, S]: each key's page
    slots: jax.Array  # [B, S]: each key's place in its page
    lengths: jax.Array  # [B]: the keys of the view that are in use
    starts: jax.Array  # [B, T]: the first key that each query sees
    ends: jax.Array  # [B, T]: the end of the keys that each query sees
    has_missing_keys: jax.Array  # [B]: a query needs a key that the cache does not hold

    @classmethod
    def of(cls, operands: AttentionOperands, options: AttentionOptions) -> "KVView":
        (batch, queries), keys = operands.query.shape[:2], key_count(operands, options)
        query_lengths = _lengths(operands.query_lengths, batch).clip(0, queries)
        lengths = _lengths(operands.key_lengths, batch).clip(0, None if options.is_ring else keys)
        oldest = jnp.maximum(lengths - keys, 0)
        offsets = lengths - query_lengths if options.is_cache else jnp.zeros_like(lengths)

        positions = (offsets - oldest)[:, None] + jnp.arange(queries)[None]
        ends = jnp.minimum(positions + options.window_right + 1, (lengths - oldest)[:, None])
        ends = jnp.where(jnp.arange(queries)[None] < query_lengths[:, None], ends, 0)
        slots = (oldest[:, None] % max(keys, 1) + jnp.arange(keys)[None]) % max(keys, 1)
        pages, slots = locate(operands.page_table, slots, len(operands.key), operands.key.shape[2])

        has_missing_keys = jnp.zeros(batch, bool)
        if operands.held is not None and operands.key_lengths is not None:
            needed = jnp.maximum(offsets - options.window_left, 0)
            has_missing_keys = (needed < operands.held[:, 0]) | (operands.key_lengths > operands.held[:, 1])
        starts = jnp.maximum(positions - options.window_left, 0)
        return cls(pages.clip(0, len(operands.key) - 1), slots, lengths - oldest, starts, ends, has_missing_keys)

    def poison(self, output: AttentionOutput) -> AttentionOutput:
        """Returns the output with NaN in every sequence that has missing keys."""
        return AttentionOutput._make(
            jnp.where(self.has_missing_keys.reshape(-1, *[1] * (x.ndim - 1)), jnp.nan, x) for x in output
        )


def _lengths(given: jax.Array | None, batch: int) -> jax.Array:
    return jnp.full(batch, UNBOUNDED) if given is None else given
