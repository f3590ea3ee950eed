"""This module adds tokens to a cache: by one kernel if there is one, and otherwise by `quantize` and scatters."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import batching

from jax_blockscale.backends import registry
from jax_blockscale.backends.fusing import FusingBackend
from jax_blockscale.backends.interface import Unsupported
from jax_blockscale.formats import Format
from jax_blockscale.fusion.graph import Value
from jax_blockscale.ops.core.primitive import Operation, Site
from jax_blockscale.ops.core.report import KernelReport, describe
from jax_blockscale.ops.kv_cache.encode import Places, Tokens, as_rows, batch_name, with_tokens
from jax_blockscale.ops.overlap.fusers import FUSERS, Fused, Surroundings
from jax_blockscale.problems.kv_store import KVStore
from jax_blockscale.reference.attention.rotation import Rotation
from jax_blockscale.sharding import types
from jax_blockscale.sharding.axes import Axes


@functools.partial(jax.jit, static_argnames=("value_size", "implementation"))
def append(
    store: KVStore,
    key: jax.Array,
    value: jax.Array | None,
    counts: jax.Array | None,
    value_size: int,
    implementation: str | None,
) -> KVStore:
    """Returns the store with each sequence's first `counts` tokens added, or all of them if `counts` is None."""
    if not key.size:
        return store
    tokens = as_rows((store.keys, store.values), key, value, value_size)
    if store.format is Format.FP8_128X128:  # a token's heads share their scales, so they cannot be sharded
        return _scattered(store, tokens, counts, implementation)
    appended = _append(store, tokens, counts, implementation=implementation)
    # The primitive's lengths are sharded as its keys are. Where the caller's may not be, XLA computes them again.
    if types.varying_axes(appended) or (store.page_table is not None and types.may_be_sharded(store)):
        return dataclasses.replace(
            store.after_append(tokens[0].shape[1], counts), keys=appended.keys, values=appended.values
        )
    return dataclasses.replace(appended, page_table=store.page_table)


def _scattered(store: KVStore, tokens: Tokens, counts: jax.Array | None, implementation: str | None) -> KVStore:
    """Appends without a kernel: it quantizes the tokens, and scatters them into each leaf."""
    count = tokens[0].shape[1]
    advanced = store.after_append(count, counts)
    places = Places(*advanced.slots_since(store.lengths, count), store.page_table)
    keys, values = with_tokens((store.keys, store.values), tokens, places, store.format, implementation)
    return dataclasses.replace(advanced, keys=keys, values=values)


def _result(store: KVStore, *_: Any, **__: Any) -> KVStore:
    """Returns the part of a store that the primitive updates, which is all but the page table."""
    return dataclasses.replace(store, page_table=None)


def _axes(result: KVStore, store: KVStore, tokens: Tokens, counts: jax.Array | None, **_: Any) -> Axes:
    """Names the axes that may be sharded. Every shard of the heads computes the same lengths."""
    b = batch_name(store.page_table)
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
    site.report(_report(backend.name, store, tokens))
    return _result(kernel())


def _fuse(
    surroundings: Surroundings,
    store: KVStore,
    tokens: Sequence[Value],
    counts: Value | None,
    implementation: str | None,
) -> Fused | None:
    """Lets the kernel condition the keys."""
    key, value = tokens
    found = surroundings.backend(implementation) and surroundings.before_rotation(key, True, key.shape[-2])
    return Fused(_implement_rotating, (store, (found[0], value), counts, found[1])) if found else None


def _implement_rotating(
    store: KVStore, tokens: Tokens, counts: jax.Array | None, gain: jax.Array, implementation: str | None, site: Site
) -> KVStore:
    backend, _ = registry.choose(implementation, site.platform, site.target)
    assert backend is not None
    assert isinstance(backend, FusingBackend)
    if isinstance(kernel := backend.plan_rotating_append(store, tokens, counts, gain), Unsupported):
        return _implement(store, (Rotation(divides=True)(tokens[0], gain), tokens[1]), counts, implementation, site)
    site.report(_report(backend.name, store, tokens, ("conditioning",)))
    return _result(kernel())


def _report(backend: str, store: KVStore, tokens: Tokens, fused: tuple[str, ...] = ()) -> KernelReport:
    return KernelReport("append", backend, fused, {"key": describe(tokens[0]), "cache": describe(store.keys)})


def _batch(leaves: Sequence[jax.Array], dims: Sequence[int | None], *, tree: Any, implementation: str | None) -> Any:
    """Batches the primitive under `vmap`, by way of the scatters."""

    def scattered(*leaves: jax.Array) -> list[jax.Array]:
        store, tokens, counts = tree.unflatten(leaves)
        return jax.tree.leaves(_result(_scattered(store, tokens, counts, implementation)))

    results = jax.vmap(scattered, tuple(dims))(*leaves)
    return results, [0] * len(results)


_append = Operation("append", _result, _implement, _axes)
batching.primitive_batchers[_append.primitive] = _batch
FUSERS[_append.primitive] = _fuse
