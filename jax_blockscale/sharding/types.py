"""Reads and sets what arrays' types say of the mesh: explicit shardings, and the manual axes over which they vary."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from jax_blockscale.sharding.axes import Axes, MeshAxes, MeshAxesByDim, as_spec, mesh_axes_of_spec
from jax_blockscale.sharding.shards import Shards


def mesh_of(avals: Sequence[Any]) -> AbstractMesh:
    """Returns the current abstract mesh, or else the first that one of these types has. It may be empty."""
    meshes = (jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in avals))
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def sizes_of(mesh: Any, *types: AxisType) -> dict[Hashable, int]:
    """Returns the size of each of the mesh's axes that has one of these types."""
    axes = zip(mesh.axis_names, mesh.axis_sizes, mesh.axis_types, strict=True)
    return {name: size for name, size, type in axes if type in types}


def mesh_axes_of(aval: Any) -> tuple[MeshAxes, ...]:
    """Returns the explicit mesh axes that shard each axis of an array of type `aval`."""
    return mesh_axes_of_spec(aval.sharding.spec, aval.ndim)


def shard_counts(x: Any) -> list[int]:
    """Returns the number of shards along each axis of an array. Under `jit` only explicit mesh axes show."""
    if x.size and isinstance(x, jax.core.Tracer):  # inside `shard_map` its sharding has no `shard_shape`
        aval = jax.typeof(x)
        return [math.prod(aval.sharding.mesh.shape[axis] for axis in entry) for entry in mesh_axes_of(aval)]
    if not x.size or getattr(x, "sharding", None) is None:
        return [1] * x.ndim
    return [whole // part for whole, part in zip(x.shape, x.sharding.shard_shape(x.shape), strict=True)]


def explicit_shards(axes: Axes, avals: Sequence[Any]) -> Shards:
    """Chooses an operation's shards on the explicit mesh axes, from its operands' types."""
    return Shards.choose(axes, sizes_of(mesh_of(avals), AxisType.Explicit), [*map(mesh_axes_of, avals)])


def may_be_sharded(tree: Any) -> bool:
    """Returns whether an operation on these arrays may yet be sharded."""
    mesh = mesh_of([*map(jax.typeof, jax.tree.leaves(tree))])
    return jax.device_count() > 1 if mesh.empty else is_partitioned(mesh)


def is_partitioned(mesh: Any) -> bool:
    """Returns whether operations under this mesh may be cut into shards. On explicit axes, a single shard counts."""
    return bool(sizes_of(mesh, AxisType.Explicit)) or any(size > 1 for size in sizes_of(mesh, AxisType.Auto).values())


def may_shard_matrices(x: jax.Array) -> bool:
    """Returns whether a mesh shards the last two axes of `x`, or has automatic axes that may."""
    aval = jax.typeof(x)
    return any(mesh_axes_of(aval)[-2:]) or any(size > 1 for size in sizes_of(mesh_of([aval]), AxisType.Auto).values())


def varying_axes(tree: Any) -> set[Hashable]:
    return {axis for leaf in jax.tree.leaves(tree) for axis in jax.typeof(leaf).manual_axis_type.varying}


def varying_over(x: jax.Array, axes: Iterable[Hashable]) -> jax.Array:
    """Returns `x` typed as varying over these manual axes too."""
    missing = {*axes} - varying_axes(x)
    return jax.lax.pcast(x, tuple(missing), to="varying") if missing else x


def resharded(x: jax.Array, mesh_axes: MeshAxesByDim) -> jax.Array:
    if mesh_axes_of(aval := jax.typeof(x)) == tuple(mesh_axes):
        return x
    return jax.sharding.reshard(x, NamedSharding(mesh_of([aval]), as_spec(mesh_axes)))


def sharded_as(x: jax.Array, aval: Any) -> jax.Array:
    return resharded(x, mesh_axes_of(aval))


def gathered(x: jax.Array) -> jax.Array:
    """Returns `x` replicated over the explicit mesh axes."""
    return resharded(x, [()] * x.ndim)


def take_along(x: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
    """Computes `jnp.take_along_axis` under any explicit sharding. The result is sharded as `x` is."""
    own = mesh_axes_of(jax.typeof(x))
    whole = [() if each == axis % x.ndim else entry for each, entry in enumerate(own)]
    with jax.sharding.use_abstract_mesh(mesh_of([jax.typeof(x), jax.typeof(indices)])):
        indices = jax.lax.broadcast_to_rank(indices, x.ndim)
        indices = resharded(
            indices, [entry if size != 1 else () for entry, size in zip(whole, indices.shape, strict=True)]
        )
        return resharded(jnp.take_along_axis(resharded(x, whole), indices, axis, mode="clip"), own)


def broadcast_as(x: jax.Array, aval: Any) -> jax.Array:
    """Broadcasts `x` to the shape and the sharding of `aval`, whose rank it has already."""
    sizes = zip(x.shape, aval.shape, mesh_axes_of(aval), strict=True)
    x = resharded(x, [entry if own == size else () for own, size, entry in sizes])
    return jnp.broadcast_to(x, aval.shape, out_sharding=aval.sharding if any(mesh_axes_of(aval)) else None)
