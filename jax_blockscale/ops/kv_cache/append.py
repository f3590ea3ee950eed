"""This module adds tokens to a cache: a few by one kernel if there is one, and otherwise by `quantize` and scatters."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import batching

from jax_blockscale.array.packed import pad_to, scales_by_row
from jax_blockscale.backends import registry
from jax_blockscale.backends.interface import Unsupported
from jax_blockscale.formats import SPECS, Format
from jax_blockscale.ops.core.per_shard import per_shard
from jax_blockscale.ops.core.primitive import Operation, Site
from jax_blockscale.ops.core.report import KernelReport, describe
from jax_blockscale.ops.kv_cache.scatter import write_tokens
from jax_blockscale.ops.quantize.api import quantize
from jax_blockscale.problems.attention import KVArray, locate
from jax_blockscale.problems.kv_store import KVStore
from jax_blockscale.sharding import types
from jax_blockscale.sharding.axes import Axes
from jax_blockscale.sharding.shards import Shards

Tokens = tuple[jax.Array, jax.Array]  # keys and values, [batch, T, heads, head size]


@functools.partial(jax.jit, static_argnames="implementation")
def append(store: KVStore, tokens: Tokens, counts: jax.Array | None, implementation: str | None) -> KVStore:
    """Returns the store with each sequence's first `counts` tokens added, or all of them if `counts` is None."""
    if not tokens[0].size:
        return store
    if store.format is Format.FP8_128X128:  # a token's heads share their scales, so they cannot be sharded
        return _scattered(store, tokens, counts, implementation)
    appended = _append(store, tokens, counts, implementation=implementation)
    # The primitive's lengths are sharded as its keys are. Where the caller's may not be, XLA computes them again.
    if types.varying_axes(appended) or (store.page_table is not None and types.may_be_sharded(store)):
        return dataclasses.replace(
            store.after_append(tokens[0].shape[1], counts), keys=appended.keys, values=appended.values
        )
    return dataclasses.replace(appended, page_table=store.page_table)


def stored_format(format: Format, width: int) -> Format:
    """Returns the format in which a cache stores `format`, for heads of `width` channels.

    The stored format has the same values, but each head of a token has scales of its own and no unused codes.
    """
    spec = SPECS[format]
    if not spec.has_float_scales:
        return format
    return Format.FP8_ROW if spec.blocks(width) == 1 else Format.FP8_1X128


def _scattered(store: KVStore, tokens: Tokens, counts: jax.Array | None, implementation: str | None) -> KVStore:
    """Appends without a kernel: it quantizes the tokens, and scatters them into each leaf."""
    width, count = store.keys.shape[-1], tokens[0].shape[1]
    advanced = store.after_append(count, counts)
    positions = store.lengths[:, None] + jnp.arange(count, dtype=jnp.int32)[None]
    is_stored = (advanced.held[:, :1] <= positions) & (positions < advanced.ends[:, None])

    def written(old: jax.Array, new: jax.Array) -> jax.Array:
        batch, channels = _batch_name(store), " _" * (old.ndim - 3)
        operands = (old, new, positions % store.capacity, is_stored, store.page_table)
        names = (f"{batch} g _{channels}", f"{batch} _ g{channels}", *[f"{batch} _"] * 3)
        return per_shard(_write, operands, old, Axes.of((operands, names), (old, names[0]), "b g"))

    def stored(kv: KVArray, x: jax.Array) -> Any:
        new = _encoded(pad_to(x, width), store.format, kv.dtype, implementation)
        return jax.tree.unflatten(jax.tree.structure(kv), map(written, jax.tree.leaves(kv), new))

    return dataclasses.replace(advanced, keys=stored(store.keys, tokens[0]), values=stored(store.values, tokens[1]))


def _batch_name(store: KVStore) -> str:
    """Returns the name of the batch axis for sharding, or "_" if the cache is paged.

    Every shard of a paged cache's batch has the whole pool of pages, and so must write all the sequences' tokens.
    """
    return "b" if store.page_table is None else "_"


def _write(
    _: Shards, old: jax.Array, new: jax.Array, slots: jax.Array, is_stored: jax.Array, page_table: jax.Array | None
) -> jax.Array:
    pages, page_size = len(old), old.shape[2]
    page, slot = locate(page_table, slots, pages, page_size)
    return write_tokens(old, new, jnp.where(is_stored, page, pages), slot)


def _encoded(x: jax.Array, format: Format | None, dtype: np.dtype, implementation: str | None) -> list[jax.Array]:
    """Returns the leaves of `x` in the stored format."""
    if format is None:
        return [_narrowed(x, dtype)]
    spec = SPECS[format]
    tensor_scale = spec.activation_tensor_scale
    data, scales, row_scales = quantize(x, format, tensor_scale=tensor_scale, implementation=implementation).to_packed()
    if stored_format(format, x.shape[-1]) is Format.FP8_ROW:
        data = data[..., : x.shape[-1]]
    return jax.tree.leaves((data, scales_by_row(scales, spec.block_rows, x.shape[-2]), row_scales))


def _narrowed(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Returns `x` in `dtype`. A finite value that is too large for it becomes its largest."""
    if x.dtype == dtype or dtype == jnp.float32:
        return x.astype(dtype)
    exact, largest = x.astype(jnp.float32), float(jnp.finfo(dtype).max)
    is_too_large = jnp.isfinite(exact) & (jnp.abs(exact) > largest)
    return jnp.where(is_too_large, jnp.copysign(largest, exact), exact).astype(dtype)


def _result(store: KVStore, *_: Any, **__: Any) -> KVStore:
    """Returns the part of a store that the primitive updates, which is all but the page table."""
    return dataclasses.replace(store, page_table=None)


def _axes(result: KVStore, store: KVStore, tokens: Tokens, counts: jax.Array | None, **_: Any) -> Axes:
    """Names the axes that may be sharded. Every shard of the heads computes the same lengths."""
    b = _batch_name(store)
    kv_axes, by_sequence = f"{b} g _ _", f"{b} _"
    fields: dict[str, Any] = {
        "held": by_sequence,
        "page_table": by_sequence,
        "keys": kv_axes,
        "values": kv_axes,
        "lengths": b,
    }
    names = dataclasses.replace(store, **fields)
    return Axes.of(((store, tokens, counts), (names, (f"{b} _ g _",) * 2, b)), (result, names), "b g")


def _implement(
    store: KVStore, tokens: Tokens, counts: jax.Array | None, implementation: str | None, site: Site
) -> KVStore:
    backend, _ = registry.choose(implementation, site.platform, site.target)  # `attend` warns of a fallback
    if backend is None or isinstance(kernel := backend.plan_append(store, tokens, counts), Unsupported):
        return _result(_scattered(store, tokens, counts, implementation))
    site.report(KernelReport("append", backend.name, (), {"key": describe(tokens[0]), "cache": describe(store.keys)}))
    return _result(kernel())


def _batch(leaves: Sequence[jax.Array], dims: Sequence[int | None], *, tree: Any, implementation: str | None) -> Any:
    """Batches the primitive under `vmap`, by way of the scatters."""

    def scattered(*leaves: jax.Array) -> list[jax.Array]:
        store, tokens, counts = tree.unflatten(leaves)
        return jax.tree.leaves(_result(_scattered(store, tokens, counts, implementation)))

    results = jax.vmap(scattered, tuple(dims))(*leaves)
    return results, [0] * len(results)


_append = Operation("append", _result, _implement, _axes)
batching.primitive_batchers[_append.primitive] = _batch
