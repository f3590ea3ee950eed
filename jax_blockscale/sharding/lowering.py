"""Lowers an operation so that each device runs it on its own shards."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jax_blockscale import _compat
from jax_blockscale.sharding import types
from jax_blockscale.sharding.axes import Axes, MeshAxesByDim, Names, mesh_axes_of_spec
from jax_blockscale.sharding.shards import Shards

Function = Callable[..., Sequence[jax.Array]]


def on_shards(context: Any, axes: Axes, local: Callable[[Shards], Function], whole: Function) -> Function:
    """Returns the function to lower for an operation, given the mesh of the lowering `context`.

    `local` gives the function that computes a shard. `whole` gives the results' types, and is never run on more than
    one device.
    """
    visible = types.mesh_of(context.avals_in)
    mesh = _compat.mesh_of_lowering(context, visible)
    if any(size > 1 for size in types.sizes_of(mesh, AxisType.Auto).values()):
        return _automatic(mesh, axes, local, whole)
    # An axis of size one counts only if types can name it, since JAX checks those. A plain program stays plain.
    if any(size > 1 or name in visible.axis_names for name, size in types.sizes_of(mesh, AxisType.Explicit).items()):
        return _explicit(mesh, axes, local, types.explicit_shards(axes, context.avals_in))
    return local(Shards())


def _explicit(mesh: Any, axes: Axes, local: Callable[[Shards], Function], shards: Shards) -> Function:
    """Maps the operation by `shard_map`, for a mesh with no automatic axes to partition over.

    Unlike `custom_partitioning`, `shard_map` embeds no address, so the program can be cached and exported.
    """
    specs = shards.operand_specs(axes)
    mapped = jax.shard_map(
        lambda *leaves: tuple(local(shards)(*leaves)),
        mesh=mesh,
        in_specs=specs,
        out_specs=shards.result_specs(axes),
        axis_names=set(types.sizes_of(mesh, AxisType.Auto, AxisType.Explicit)),
        check_vma=False,
    )
    return lambda *leaves: mapped(*jax.sharding.reshard(leaves, tuple(NamedSharding(mesh, spec) for spec in specs)))


def _automatic(mesh: Any, axes: Axes, local: Callable[[Shards], Function], whole: Function) -> Function:
    """Maps the operation by `custom_partitioning`, since XLA tells the shardings on automatic axes only as it compiles.

    XLA leaves manual axes out of those shardings, but collectives count the devices of the whole mesh.
    """
    sizes = types.sizes_of(mesh, AxisType.Auto, AxisType.Explicit)
    remaining = AbstractMesh(tuple(sizes.values()), tuple(name for name in mesh.axis_names if name in sizes))
    manual = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Manual))

    def mesh_axes(array: Any) -> MeshAxesByDim:
        spec = PartitionSpec()
        with contextlib.suppress(NotImplementedError, ValueError):  # a sharding that is not along whole mesh axes
            spec = _compat.spec_of(array.sharding, array.ndim, remaining)
        return mesh_axes_of_spec(spec, array.ndim)

    def partition(_: Any, operands: Sequence[Any], results: Sequence[Any]) -> Any:
        shards = Shards.choose(axes, sizes, [*map(mesh_axes, operands)], [*map(mesh_axes, results)])

        def on_shard(*leaves: jax.Array) -> Sequence[jax.Array]:
            with jax.sharding.use_abstract_mesh(manual):  # or the caller's mesh would apply
                return local(shards)(*leaves)

        result_shardings = [NamedSharding(remaining, spec) for spec in shards.result_specs(axes)]
        operand_shardings = tuple(NamedSharding(remaining, spec) for spec in shards.operand_specs(axes))
        return manual, on_shard, result_shardings, operand_shardings

    partitioned = custom_partitioning(lambda *leaves: list(whole(*leaves)))
    partitioned.def_partition(partition, decode_shardings=False, sharding_rule=_rule(axes))
    return partitioned


def _rule(axes: Axes) -> SdyShardingRule:
    """Returns the rule by which Shardy propagates shardings between the operands and the results."""
    count = len(axes.operands)
    unsharded = {name for name, max_shards in axes.max_shards if max_shards == 1}

    def factors(array: int, names: Names) -> list[str]:
        return [f"own{array}_{axis}" if name is None or name in unsharded else name for axis, name in enumerate(names)]

    arrays = [factors(*each) for each in enumerate((*axes.operands, *axes.results))]
    mappings = tuple(ArrayMapping(*each) for each in arrays)
    return SdyShardingRule(mappings[:count], mappings[count:])
