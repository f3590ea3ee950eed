"""Defines `device_put` and `partition_specs`, which turn a sharding of an array's axes into those of its leaves."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jax_blockscale.array import arrangement, storage
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.formats import SPECS
from jax_blockscale.ops.kv_cache.cache import KVCache
from jax_blockscale.ops.kv_cache.pool import KVPool
from jax_blockscale.ops.quantize.prepare import repack
from jax_blockscale.sharding.axes import MeshAxesByDim, as_spec, mesh_axes_of_spec

Placed = TypeVar("Placed")


def partition_specs(q: Any, spec: PartitionSpec | NamedSharding) -> Any:
    """Returns a tree like `q` with a spec for each leaf, as `shard_map` and `jit` take it. A sharding gives shardings.

    Args:
        q: a `QuantizedArray`, a `KVCache`, a `KVPool` or a plain array. Its leaves may be `jax.ShapeDtypeStruct`s.
        spec: how to shard the axes of `q.shape`, or for a cache, those of `[batch, tokens, kv_heads, head_dim]`, or
            for a pool, those of `[num_pages, page_size, kv_heads, head_dim]`.

    >>> import jax.numpy as jnp, jax_blockscale as jbs
    >>> w = jbs.quantize(jnp.ones((64, 8)), "mxfp4", axis=0)
    >>> [tuple(leaf) for leaf in jax.tree.leaves(partition_specs(w, jax.P("model", None)))]
    [(None, 'model'), (None, 'model')]
    """
    if not isinstance(spec, PartitionSpec | NamedSharding):
        raise TypeError(f"spec must be a PartitionSpec or a NamedSharding, not {type(spec).__name__}")
    if isinstance(q, KVCache):
        return _of_cache(q, spec)
    if isinstance(q, KVPool):
        return _of_pool(q, spec)
    mesh_axes = _mesh_axes(spec, _rank(q))
    if not isinstance(q, QuantizedArray):
        return spec
    if any(entry and not can for entry, can in zip(mesh_axes, _can_be_cut(q), strict=True)):
        raise ValueError(
            f"{_spec_of(spec)} shards an axis that this {q.format} array of shape {q.shape} stores inside another; "
            "shard it with device_put, and take the specs of the result. Of axes that are blocked as one, only the "
            "first can be sharded"
        )
    if num_shards := _num_shards(spec, mesh_axes):
        _check_blocks(q, num_shards)
        if not _fits(q, num_shards) and not storage.is_prepared(q):
            raise ValueError(
                f"{_spec_of(spec)} would cut inside the matrices {storage.shape(q)} that this {q.format} array of "
                f"shape {q.shape} stores; its numbers of shards must divide {storage.max_shards(q)}"
            )
        if not _fits(q, num_shards):
            raise ValueError(
                f"{_spec_of(spec)} would cut the tiles of this prepared {q.format} array of shape {q.shape}; shard it "
                "with device_put, which pads each shard, and take the specs of the result"
            )
    return jax.tree.unflatten(
        jax.tree.structure(q), [_like(spec, leaf) for leaf in storage.labels_by_leaf(q, mesh_axes)]
    )


def device_put(q: Placed, sharding: Any) -> Placed:
    """Places a `QuantizedArray`, a `KVCache` or a `KVPool` on devices, as `jax.device_put` places a plain array.

    `sharding` describes the axes that `partition_specs` lists. Every shard must hold whole blocks. A prepared array
    is repacked if its shards need other padding.

    >>> import jax.numpy as jnp, jax_blockscale as jbs
    >>> w = jbs.quantize(jnp.ones((64, 8)), "mxfp4", axis=0)
    >>> mesh = jax.make_mesh((1,), ("model",))
    >>> device_put(w, NamedSharding(mesh, jax.P(None, "model"))).shape
    (64, 8)
    """
    if not isinstance(sharding, PartitionSpec | NamedSharding):
        if isinstance(sharding, jax.sharding.Sharding) and not sharding.is_fully_replicated:
            raise TypeError(f"sharding must be a NamedSharding, a PartitionSpec or a device, not {sharding}")
        return jax.device_put(q, sharding)
    return place(q, sharding, jax.device_put)


def place(q: Placed, sharding: PartitionSpec | NamedSharding, put: Callable[[Any, Any], Any]) -> Placed:
    """Shards `q` by `put`, which takes a tree and a spec for each of its leaves."""
    placed: Any = _divisible(q, sharding, put) if isinstance(q, QuantizedArray) else q
    return put(placed, partition_specs(placed, sharding))


def regrouped_for(q: QuantizedArray, sharding: PartitionSpec | NamedSharding) -> QuantizedArray:
    """Returns `q` with leaves that have each axis which `sharding` cuts, if they can."""
    return arrangement.with_outermost(q, [axis for axis, entry in enumerate(_mesh_axes(sharding, q.ndim)) if entry])


def _divisible(
    q: QuantizedArray, sharding: PartitionSpec | NamedSharding, put: Callable[[Any, Any], Any]
) -> QuantizedArray:
    """Returns `q` stored so that its leaves divide as `sharding` asks, if they can."""
    layout, q = storage.layout(q), regrouped_for(q, sharding)  # regrouping unprepares what it cuts inside a tile
    if layout is None or not (num_shards := _num_shards(sharding, _mesh_axes(sharding, q.ndim))):
        return q
    *_, rows, length = (count or 1 for count in storage.stored_labels(q, num_shards))
    padded_rows, padded_length = storage.padded_shards(q)
    if storage.is_prepared(q) and _fits(q, num_shards) and padded_rows in (1, rows) and padded_length in (1, length):
        return q
    return repack(place(storage.in_layout(q, None), sharding, put), layout, num_shards=(rows, length))


def _can_be_cut(q: QuantizedArray) -> list[bool | None]:
    """Tells for each axis of `q` whether a range of it is a range of the leaves."""
    view = storage.view(q)
    return [size == 1 or label for size, label in zip(q.shape, view.labels([True] * view.source_rank), strict=True)]


def _rank(q: Any) -> int:
    if not hasattr(q, "ndim"):
        raise TypeError(f"q must be a QuantizedArray, a KVCache, a KVPool or an array, not {type(q).__name__}")
    return int(q.ndim)


def _spec_of(spec: PartitionSpec | NamedSharding) -> PartitionSpec:
    return spec.spec if isinstance(spec, NamedSharding) else spec


def _mesh_axes(spec: PartitionSpec | NamedSharding, rank: int) -> MeshAxesByDim:
    if len(_spec_of(spec)) > rank:
        raise ValueError(f"{_spec_of(spec)} has more entries than the array's {rank} axes")
    return mesh_axes_of_spec(_spec_of(spec), rank)


def _like(spec: PartitionSpec | NamedSharding, mesh_axes: Any) -> PartitionSpec | NamedSharding:
    """Returns the spec for `mesh_axes`, as a sharding on the same mesh if `spec` is one."""
    own = as_spec(mesh_axes)
    return spec.update(spec=own) if isinstance(spec, NamedSharding) else own


def _num_shards(spec: PartitionSpec | NamedSharding, mesh_axes: MeshAxesByDim) -> list[int]:
    """Returns the number of shards along each axis, or an empty list if the mesh is unknown."""
    sizes = (spec.mesh if isinstance(spec, NamedSharding) else jax.sharding.get_abstract_mesh()).shape
    is_known = all(axis in sizes for entry in mesh_axes for axis in entry)
    return [math.prod(sizes[axis] for axis in entry) for entry in mesh_axes] if is_known else []


def _fits(q: QuantizedArray, num_shards: list[int]) -> bool:
    """Returns whether the leaves of `q` divide into these numbers of shards without being repacked."""
    return all(max_shards % count == 0 for max_shards, count in zip(storage.max_shards(q), num_shards, strict=True))


def _check_blocks(q: QuantizedArray, num_shards: list[int]) -> None:
    spec, view = SPECS[q.format], storage.view(q)
    blocks = view.labels([*[1] * view.source_rank, spec.block_rows, spec.block or 1])
    # One step along an axis passes over all the axes that are stored inside it.
    steps = (factors[0].stride if factors else 1 for factors in view.axes)
    units = ((block or 1) // math.gcd(block or 1, step) for block, step in zip(blocks, steps, strict=True))
    multiples = [count * unit if count > 1 else 1 for count, unit in zip(num_shards, units, strict=True)]
    padded = tuple(size + -size % multiple for size, multiple in zip(q.shape, multiples, strict=True))
    if padded != q.shape:
        raise ValueError(
            f"this {q.format} array of shape {q.shape} does not divide into {tuple(num_shards)} shards of whole "
            f"blocks; pad it first, with pad(q, {padded}), and what it is multiplied by likewise"
        )


def _of_cache(cache: KVCache, spec: PartitionSpec | NamedSharding) -> KVCache:
    *stack, batch, tokens, heads, head_dim = _mesh_axes(spec, cache.lengths.ndim + 3)
    if tokens or head_dim:
        raise ValueError(f"a cache is sharded by batch and kv_heads only, but {_spec_of(spec)} cuts other axes")
    # Any sequence may use any page of a pool.
    store = _like(spec, (*stack, batch if cache.page_table is None else (), heads, (), ()))
    by_sequence: Any = _like(spec, (*stack, batch))
    return dataclasses.replace(
        cache,
        lengths=by_sequence,
        page_table=None if cache.page_table is None else by_sequence,
        _keys=partition_specs(cache._keys, store),
        _values=partition_specs(cache._values, store),
        _held=by_sequence,
        _conditioning=jax.tree.map(lambda _: _like(spec, (*stack, batch, heads)), cache._conditioning),
    )


def _of_pool(pool: KVPool, spec: PartitionSpec | NamedSharding) -> KVPool:
    *stack, pages, tokens, heads, head_dim = _mesh_axes(spec, pool._keys.ndim)
    if pages or tokens or head_dim:
        raise ValueError(
            "a pool's axes are [num_pages, page_size, kv_heads, head_dim], and it is sharded by kv_heads only, but "
            f"{_spec_of(spec)} cuts other axes"
        )
    store = _like(spec, (*stack, (), heads, (), ()))
    conditioning = jax.tree.map(lambda _: _like(spec, (*stack, heads)), pool._conditioning)
    return pool._with(
        partition_specs(pool._keys, store), partition_specs(pool._values, store), _conditioning=conditioning
    )
