"""This module registers quantized arrays and caches with `flax.serialization`, for both NNX and Linen.

A quantized array's state dict is `{description: packed leaves}`. The description is a key, and not a value, so that
the leaves are all arrays, which `jit` and `scan` take.
"""

import json
from collections.abc import Mapping
from typing import Any

import jax
from flax import serialization
from flax.core import meta

from jax_blockscale.array import storage, trees
from jax_blockscale.array.arrangement import stored_like
from jax_blockscale.array.packed import Packed
from jax_blockscale.array.quantized import QuantizedArray, check_quantized
from jax_blockscale.array.reordered import ReorderedArray
from jax_blockscale.ops.core.primitive import is_quantized
from jax_blockscale.ops.kv_cache.cache import KVCache
from jax_blockscale.ops.kv_cache.pool import KVPool
from jax_blockscale.ops.quantize.prepare import repack


def array_from_state(state: Mapping[str, Any]) -> QuantizedArray:
    """Returns the packed array that a state dict holds."""
    try:
        ((description, leaves),) = state.items()
        order = (leaves := dict(leaves)).pop("order", None)
        q = storage.with_order(storage.from_fields(Packed.of(**leaves), json.loads(description)), order)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        where = serialization.current_path() or "the kernel"
        raise ValueError(f"{where} is no QuantizedArray; restore it as it was stored, and then quantize it") from error
    return check_quantized(q)


def _array_state(q: QuantizedArray) -> dict[str, Any]:
    q = trees.unboxed(q)
    order = {} if q.order is None else {"order": q.order}
    return {json.dumps(storage.fields(storage.without_order(q))): q.to_packed()._asdict() | order}


def _restore_array(target: QuantizedArray, state: Mapping[str, Any]) -> QuantizedArray:
    """Returns the stored array, with the dtype, the view, the layout and the leaves' annotations of `target`."""
    like, stored = trees.unboxed(target), array_from_state(state)
    q = stored_like(stored, like) if (stored.shape, stored.axis) == (like.shape, like.axis) else None
    if q is None or q.format != like.format or (q.order is None) != (like.order is None):
        raise ValueError(f"{serialization.current_path()} was stored as {stored}, so it cannot be restored into {like}")
    if storage.spec(q) != storage.spec(like):
        own, wanted = (storage.spec(each).scale.value for each in (q, like))
        raise ValueError(
            f"{serialization.current_path()} was stored with {own} scales, but its target has {wanted} ones"
        )
    q = storage.with_dtype(q, like.dtype)
    return meta.replace_boxed(
        target,
        repack(q, storage.layout(like), num_shards=storage.padded_shards(like)) if storage.is_prepared(like) else q,
    )


def _cache_fields(cache: KVCache | KVPool) -> dict[str, Any]:
    fields = jax.tree.leaves_with_path(cache, is_leaf=is_quantized)
    return {jax.tree_util.keystr(path, simple=True, separator="."): value for path, value in fields}


def _restore_cache(target: KVCache | KVPool, state: dict[str, Any]) -> Any:
    fields = _cache_fields(target)
    restored = serialization.from_state_dict(fields, state) if state.keys() == fields.keys() else None
    if restored is None or any(restored[name].shape != own.shape for name, own in fields.items()):
        where = serialization.current_path()
        raise ValueError(f"the cache at {where} was created with other sizes or conditioning than its target")
    return jax.tree.unflatten(jax.tree.structure(target, is_leaf=is_quantized), restored.values())


for _array_type in (QuantizedArray, ReorderedArray):
    serialization.register_serialization_state(_array_type, _array_state, _restore_array)
for _type in (KVCache, KVPool):
    serialization.register_serialization_state(
        _type, lambda cache: serialization.to_state_dict(_cache_fields(cache)), _restore_cache
    )
