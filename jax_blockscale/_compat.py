"""Everything that the package takes from JAX's private modules."""

from typing import Any

from jax._src.core import NamedAxisEffect
from jax._src.core import auto_insert_reshard as match_varying_axes
from jax._src.sharding_impls import SPMDAxisContext

__all__ = ["NamedAxisEffect", "is_partitioned", "match_varying_axes"]


def is_partitioned(lowering_context: Any) -> bool:
    """Whether XLA will still split what is being lowered over several devices."""
    axes = lowering_context.module_context.axis_context
    if isinstance(axes, SPMDAxisContext):
        return any(size > 1 for name, size in axes.mesh.shape.items() if name not in axes.manual_axes)
    return getattr(axes, "num_devices", 1) > 1
