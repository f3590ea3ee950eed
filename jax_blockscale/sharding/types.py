"""What arrays' types say of the mesh: explicit shardings, and the manual axes over which they vary."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from jax_blockscale.sharding.axes import Axes, Cuts, MeshAxes, as_spec, mesh_axes
from jax_blockscale.sharding.shards import Shards


def mesh_of(avals: Sequence[Any]) -> AbstractMesh:
    meshes = (jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in avals))
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def sizes_of(mesh: Any, *types: AxisType) -> dict[Hashable, int]:
    """Of the mesh's axes of these types."""
    axes = zip(mesh.axis_names, mesh.axis_sizes, mesh.axis_types, strict=True)
    return {name: size for name, size, type in axes if type in types}


def cuts_of(aval: Any) -> tuple[MeshAxes, ...]:
    return mesh_axes(aval.sharding.spec, aval.ndim)


def shard_counts(x: Any) -> list[int]:
    """Into how many shards each axis of an array is cut. Under `jit` only explicit mesh axes show."""
    if x.size and isinstance(x, jax.core.Tracer):  # inside `shard_map` its sharding has no `shard_shape`
        aval = jax.typeof(x)
        return [math.prod(aval.sharding.mesh.shape[axis] for axis in cut) for cut in cuts_of(aval)]
    if not x.size or getattr(x, "sharding", None) is None:
        return [1] * x.ndim
    return [whole // part for whole, part in zip(x.shape, x.sharding.shard_shape(x.shape), strict=True)]


def explicit_shards(axes: Axes, avals: Sequence[Any]) -> Shards:
    return Shards.choose(axes, sizes_of(mesh_of(avals), AxisType.Explicit), [*map(cuts_of, avals)])


def may_be_sharded(tree: Any) -> bool:
    """Whether an operation on these arrays may yet be cut into shards. On explicit axes, one shard counts."""
    mesh = mesh_of([*map(jax.typeof, jax.tree.leaves(tree))])
    if mesh.empty:
        return jax.device_count() > 1
    return bool(sizes_of(mesh, AxisType.Explicit)) or any(size > 1 for size in sizes_of(mesh, AxisType.Auto).values())


def varying_axes(tree: Any) -> set[Hashable]:
    return {axis for leaf in jax.tree.leaves(tree) for axis in jax.typeof(leaf).manual_axis_type.varying}


def with_cuts(x: jax.Array, cuts: Cuts) -> jax.Array:
    if cuts_of(aval := jax.typeof(x)) == tuple(cuts):
        return x
    return jax.sharding.reshard(x, NamedSharding(mesh_of([aval]), as_spec(cuts)))


def sharded_as(x: jax.Array, aval: Any) -> jax.Array:
    return with_cuts(x, cuts_of(aval))


def gathered(x: jax.Array) -> jax.Array:
    return with_cuts(x, [()] * x.ndim)


def broadcast_as(x: jax.Array, aval: Any) -> jax.Array:
    """`x` has its rank already."""
    sizes = zip(x.shape, aval.shape, cuts_of(aval), strict=True)
    x = with_cuts(x, [cut if own == size else () for own, size, cut in sizes])
    return jnp.broadcast_to(x, aval.shape, out_sharding=aval.sharding if any(cuts_of(aval)) else None)
