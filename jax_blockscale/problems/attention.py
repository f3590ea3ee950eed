"""What an attention call consists of, which keys each query sees, and where they lie."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.precision import Precision

KVArray = jax.Array | QuantizedArray

# A window this wide hides nothing, and adding it to a position does not overflow.
UNBOUNDED = 2**30 - 1
ROW_MULTIPLE = 32  # of channels, to which a cache pads its heads so that kernels can read them as they are


@dataclasses.dataclass(frozen=True)
class AttentionOptions:
    scale: float
    window_left: int = UNBOUNDED  # how many keys a query sees on each side of its own position
    window_right: int = UNBOUNDED
    soft_cap: float | None = None
    is_fp8: bool = False
    capacity: int | None = None  # of a cache, whose queries are its sequences' last tokens
    implementation: str | None = None
    precision: Precision = Precision.DEFAULT

    @property
    def is_cache(self) -> bool:
        return self.capacity is not None

    @property
    def is_ring(self) -> bool:
        return self.is_cache and self.window_left != UNBOUNDED


class AttentionOperands(NamedTuple):
    """For B sequences of T queries with N heads, and S keys with K heads.

    `key`, `value`, `bias`, `mask` and `sinks` may have fewer than B entries, and then repeat. A cache's keys and
    values are `[pages, K, page size, H or more]`; without a table, each sequence has one page.
    """

    query: jax.Array  # [B, T, N, H]
    key: KVArray  # [B, S, K, H]
    value: KVArray
    bias: jax.Array | None = None  # [B, N, T, S], where any may be 1
    mask: jax.Array | None = None
    sinks: jax.Array | None = None  # float32 [B, N]
    query_segments: jax.Array | None = None  # [B, T]
    key_segments: jax.Array | None = None  # [B, S]
    query_lengths: jax.Array | None = None  # [B]
    key_lengths: jax.Array | None = None
    page_table: jax.Array | None = None  # [B, pages]
    held: jax.Array | None = None  # [B, 2]: the first position that a cache still holds, and a bound on its length


class AttentionOutput(NamedTuple):
    out: jax.Array  # as the query
    log_sum_exp: jax.Array  # float32 [B, T, N]


def key_count(operands: AttentionOperands, options: AttentionOptions) -> int:
    return operands.key.shape[1] if options.capacity is None else options.capacity


def kv_heads(operands: AttentionOperands, options: AttentionOptions) -> int:
    return operands.key.shape[1 if options.is_cache else 2]


def locate(page_table: jax.Array | None, slots: jax.Array, pages: int, page_size: int) -> tuple[jax.Array, jax.Array]:
    """The pages of `[B, any]` slots, and their places in them."""
    if page_table is None:
        return jnp.broadcast_to(jnp.arange(len(slots))[:, None] % pages, slots.shape), slots
    return jnp.take_along_axis(page_table, slots // page_size, axis=1, mode="clip"), slots % page_size


class KVView(NamedTuple):
    """Each sequence's S keys in order, from the oldest that there is room for."""

    pages: jax.Array  # [B, S]
    slots: jax.Array
    lengths: jax.Array  # [B]
    starts: jax.Array  # [B, T]: a query sees the keys from here up to its end
    ends: jax.Array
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
        """NaN for the sequences that are lost."""
        return AttentionOutput._make(
            jnp.where(self.has_missing_keys.reshape(-1, *[1] * (x.ndim - 1)), jnp.nan, x) for x in output
        )


def _lengths(given: jax.Array | None, batch: int) -> jax.Array:
    return jnp.full(batch, UNBOUNDED) if given is None else given
