"""This module holds everything that the package takes from JAX's private modules."""

from typing import Any

from jax._src import dispatch
from jax._src.core import NamedAxisEffect
from jax._src.core import auto_insert_reshard as match_varying_axes
from jax._src.core import trace_state_clean as is_eager
from jax._src.interpreters.batching import batch_jaxpr2 as batch_jaxpr
from jax._src.interpreters.partial_eval import close_jaxpr, separate_consts
from jax._src.sharding_impls import SPMDAxisContext, parse_flatten_op_sharding
from jax.extend.core import Primitive
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

__all__ = [
    "NamedAxisEffect",
    "allow_custom_partitioning",
    "batch_jaxpr",
    "close_jaxpr",
    "is_eager",
    "match_varying_axes",
    "mesh_of_lowering",
    "producer_of",
    "separate_consts",
    "spec_of",
]


def allow_custom_partitioning(primitive: Primitive) -> None:
    """Tells JAX that lowering `primitive` needs the devices, as `custom_partitioning` does."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def mesh_of_lowering(context: Any, visible: AbstractMesh) -> AbstractMesh:
    """Returns the mesh on which an operation will run. The mesh that is `visible` in its types may be empty."""
    axes = context.module_context.axis_context
    if isinstance(axes, SPMDAxisContext):
        mesh = axes.mesh.abstract_mesh
        return mesh.update_axis_types(dict.fromkeys(axes.manual_axes, AxisType.Manual))
    devices = getattr(axes, "num_devices", 1)
    meshes = (visible, getattr(axes, "abstract_mesh", None), AbstractMesh((devices,), ("devices",)))
    return next(mesh for mesh in meshes if mesh is not None and not mesh.empty and mesh.size == devices)


def producer_of(x: Any) -> tuple[str, dict[str, Any], Any] | None:
    """Returns the name, the parameters and the first input of the equation that computed `x`, if it is being traced."""
    while hasattr(x, "primal"):
        x = x.primal
    equation = getattr(x, "parent", None)
    return (
        (equation.primitive.name, equation.params, equation.in_tracers[0]) if equation and equation.in_tracers else None
    )


def spec_of(sharding: Any, rank: int, mesh: AbstractMesh) -> PartitionSpec:
    """Returns the `PartitionSpec` on `mesh` that equals any kind of `sharding`, for an array of `rank` axes."""
    return parse_flatten_op_sharding(sharding._to_xla_hlo_sharding(rank), mesh)[0]
