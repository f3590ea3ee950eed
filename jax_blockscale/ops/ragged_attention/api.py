"""This module has `ragged_paged_attention`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_blockscale import checks
from jax_blockscale.backends import registry
from jax_blockscale.ops.attention import api
from jax_blockscale.ops.kv_cache.conditioning import conditioned_keys, conditioned_queries, mean_of, uncentred
from jax_blockscale.ops.kv_cache.pool import KVPool
from jax_blockscale.ops.ragged_attention import ranges
from jax_blockscale.ops.ragged_attention.primitive import run
from jax_blockscale.precision import PrecisionLike
from jax_blockscale.problems.attention import UNBOUNDED
from jax_blockscale.problems.ragged_step import RaggedStep


def ragged_paged_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    pool: KVPool,
    kv_lens: ArrayLike,
    page_indices: ArrayLike,
    cu_q_lens: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    window: int | None = None,
    sinks: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    mask: ArrayLike | None = None,
    precision: PrecisionLike = None,
    return_residual: bool = False,
    implementation: str | None = None,
) -> tuple[Any, KVPool]:
    """Stores the new tokens of many sequences in a pool, attends causally, and returns the result and the pool.

    There are T new tokens in all, of B sequences. One compiled program takes any mix of lengths. The store is in place
    where `jit` is given the pool as a donated argument. The caller must copy a shared page before a step writes to it.

    A sequence with a length, offset or needed page number that is out of range stores nothing and gives NaN. If that
    is known while tracing, it raises `ValueError`. Page numbers past a sequence's length or before its window are never
    read.

    Args:
        query: `[T, heads, head_dim]`, with the sequences one after another. The result is `[T, heads, value_dim]`.
        key: `[T, kv_heads, head_dim]`, where `kv_heads` divides `heads` (GQA).
        value: `[T, kv_heads, value_dim]`, or None if the pool is latent.
        pool: the `KVPool`.
        kv_lens: `[B]` numbers of tokens, which count the new ones too.
        page_indices: `[B, pages]` page numbers. Position p of a sequence is in its page `p // page_size`.
        cu_q_lens: `[B + 1]` offsets. Sequence i has the rows from `cu_q_lens[i]` to `cu_q_lens[i + 1]`, possibly none.
            Later rows give zeros and store nothing.
        scale: the factor of the logits; by default `head_dim ** -0.5`.
        window: how many keys a query sees, its own included.
        sinks: `[heads]` logits that join the softmax's denominator.
        logits_soft_cap: turns a scaled logit x into `cap * tanh(x / cap)`.
        mask: `[T, n]` booleans, for trees of drafts. A query sees those of its sequence's first n new tokens where its
            row is true, and where causality and the window allow it.
        precision: as in `dot_product_attention`.
        return_residual: returns `(out, residual), pool`, with each query's log-sum-exp as float32 `[T, heads]`.
        implementation: the back end to use, as in `matmul`.

    >>> pool = KVPool.create(num_pages=2, page_size=4, kv_heads=1, head_dim=1, format=None)
    >>> zeros, value = jnp.zeros((4, 1, 1)), jnp.array([2.0, 4.0, 7.0, 9.0]).reshape(4, 1, 1)
    >>> out, pool = ragged_paged_attention(zeros, zeros, value, pool, [2, 1], [[1], [0]], [0, 2, 3])
    >>> out.ravel()  # two tokens of one sequence, one of another, and a row of padding
    Array([2., 3., 7., 0.], dtype=float32)
    """
    if not isinstance(pool, KVPool):
        raise TypeError(f"pool must be a KVPool, not {type(pool).__name__}")
    pool._check()
    query = _checked_query(query, pool)
    key, value = pool._checked_tokens(key, value, len(query))
    lengths, table, starts = _checked_indices(kv_lens, page_indices, cu_q_lens, pool)
    if window is not None and (window := min(checks.integer(window, "window"), UNBOUNDED + 1)) < 1:
        raise ValueError(f"{window=} must be at least 1, or None")
    ranges.check_known(kv_lens, page_indices, cu_q_lens, len(query), table.shape[1], pool, window)
    registry.check_known(implementation, "implementation")

    lengths, table, starts = _with_pages(lengths, table, starts)
    query, factor = api.with_scale(query, scale)
    sinks, mask = api.checked_sinks(sinks, query.shape[1]), _checked_mask(mask, len(query))
    conditioning, mean = pool._conditioning, mean_of(pool._conditioning)
    new = conditioned_queries(conditioning, query, logits_soft_cap), conditioned_keys(conditioning, key), value
    step = RaggedStep(*new, pool._keys, pool._values, lengths, table, starts, sinks if mean is None else None, mask)
    options = pool._options(factor, window, logits_soft_cap, table.shape[1] * pool.page_size, precision, implementation)
    output, keys, values = run(step, dataclasses.replace(options, is_ragged=True), pool.format)
    out, residual = output if mean is None else uncentred(output, mean, query, factor, sinks)
    return (out, residual) if return_residual else out, pool._with(keys, values)


def _checked_query(query: Any, pool: KVPool) -> jax.Array:
    checked = checks.float_array(query, "query")
    if (
        checked.ndim != 3
        or checked.shape[1] % pool.kv_heads
        or not checked.shape[1]
        or checked.shape[2] != pool.head_dim
    ):
        raise ValueError(
            f"for this pool, query must be [T, a multiple of {pool.kv_heads}, {pool.head_dim}], not {checked.shape}"
        )
    checks.countable(len(checked), "tokens in a step", UNBOUNDED)
    checks.countable(pool.num_pages * pool.page_size * pool.kv_heads, "heads of tokens in a pool")
    return checked


def _checked_indices(kv_lens: Any, page_indices: Any, cu_q_lens: Any, pool: KVPool) -> tuple[jax.Array, ...]:
    lengths, table = checks.index_array(kv_lens, "kv_lens"), checks.index_array(page_indices, "page_indices")
    starts = checks.index_array(cu_q_lens, "cu_q_lens")
    if table.ndim != 2 or lengths.shape != (len(table),) or starts.shape != (len(table) + 1,):
        raise ValueError(
            "for B sequences, kv_lens, page_indices and cu_q_lens must be [B], [B, pages] and [B + 1], but their "
            f"shapes are {lengths.shape}, {table.shape} and {starts.shape}"
        )
    checks.countable(table.shape[1] * pool.page_size, "slots in a row of page_indices", UNBOUNDED)
    return lengths, table, starts


def _with_pages(lengths: jax.Array, table: jax.Array, starts: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the same step with at least one sequence, and one entry of the table for each, as kernels need."""
    if not len(table):
        lengths, starts = jnp.zeros(1, jnp.int32), starts.repeat(2)
    return lengths, table if table.size else jnp.full((len(lengths), 1), -1, jnp.int32), starts


def _checked_mask(mask: Any, tokens: int) -> jax.Array | None:
    if mask is None:
        return None
    if (checked := checks.array(mask, "mask")).dtype != bool:
        raise TypeError(f"mask must hold booleans, not {checked.dtype}")
    if checked.ndim != 2 or len(checked) != tokens:
        raise ValueError(f"mask must be [{tokens}, n], with a row for each token, but its shape is {checked.shape}")
    return checked if checked.size else None
