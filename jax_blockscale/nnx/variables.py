"""Defines `QuantizedParam`, the NNX variable that holds a `QuantizedArray`."""

from collections.abc import Callable
from typing import Any, Self

import jax
from flax import nnx
from flax.nnx.spmd import get_var_pspec
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jax_blockscale import flax_common
from jax_blockscale.array import trees
from jax_blockscale.array.quantized import QuantizedArray, check_quantized
from jax_blockscale.nnx.fold import Fold
from jax_blockscale.ops.placement import partition_specs, place
from jax_blockscale.ops.quantize.prepare import sharding_of

# These hooks were written for the plain kernel, and have had their effect on the values that are quantized.
_VALUE_HOOKS = ("on_create_value", "on_get_value", "on_set_value")


class QuantizedParam(nnx.Variable[QuantizedArray]):
    """A `QuantizedParam` holds a frozen `QuantizedArray`.

    It is not an `nnx.Param`, so optimizers and `nnx.grad` leave it alone. A sharding annotation describes the array's
    own shape. `nnx.get_partition_spec` and `nnx.eval_shape` turn it into one for each leaf.

    >>> import jax.numpy as jnp, jax_blockscale as jbs
    >>> kernel = QuantizedParam(jbs.quantize(jnp.ones((64, 8)), "mxfp4", axis=0))
    >>> kernel.get_value().shape, isinstance(kernel, nnx.Param)
    ((64, 8), False)
    """

    def __init__(self, value: QuantizedArray, *, eager_sharding: bool | None = None, **metadata: Any) -> None:
        if not trees.may_stand_in(value):
            check_quantized(value, "value")
        # Flax would give every leaf the same spec.
        super().__init__(value, eager_sharding=False, **metadata)
        is_eager = nnx.using_eager_sharding() if eager_sharding is None else eager_sharding
        mesh = self.get_metadata("mesh", None) or jax.sharding.get_abstract_mesh()
        if is_eager and self.get_metadata("out_sharding", None) and not mesh.empty:
            spec: Any = get_var_pspec(self)
            sharding = spec if isinstance(mesh, AbstractMesh) else NamedSharding(mesh, spec)
            self.set_raw_value(place(value, sharding, _sharding_function(value, mesh)))

    @classmethod
    def _from_kernel(
        cls,
        variable: nnx.Variable,
        fold: Fold,
        formats: flax_common.Formats,
        scale_rule: str | None = None,
        /,
        **metadata: Any,
    ) -> Self:
        """Folds, quantizes and prepares a layer's kernel, and keeps its metadata."""
        kernel = variable.get_value()
        metadata |= {key: value for key, value in variable.get_metadata().items() if key not in _VALUE_HOOKS}
        metadata["ref"] = False  # nothing updates a frozen kernel, and a `jax.Ref` holds only one array
        if isinstance(names := metadata.get("out_sharding"), NamedSharding):
            metadata["mesh"], names = names.mesh, names.spec
        if names:
            metadata["out_sharding"] = fold.names(tuple(names))
            if kernel.ndim > max(len(names), len(fold.shape)):
                # The names may lack the stacked axes, so the kernel stays sharded as it is.
                metadata["eager_sharding"] = False
        if not isinstance(kernel, QuantizedArray) or kernel.shape[-len(fold.shape) :] == fold.shape:
            kernel = fold.matrix(kernel)  # an initializer may also give a quantized kernel that is folded already
        stored = flax_common.stored(kernel, formats.format, formats.input_format, scale_rule)
        return cls(check_quantized(stored), **metadata)

    def __getattr__(self, name: str) -> Any:
        """Adds `sharding`, which `nnx.eval_shape` asks for. It goes by the annotation only where there is none."""
        if name == "sharding" and isinstance(q := self.get_raw_value(), QuantizedArray):
            return sharding_of(q)
        return super().__getattr__(name)

    def replace(self, *args: Any, **metadata: Any) -> Any:
        return super().replace(*map(self._for_each_leaf, args), **metadata)

    def set_value(self, value: Any, **options: Any) -> None:
        super().set_value(self._for_each_leaf(value), **options)

    def _for_each_leaf(self, value: Any) -> Any:
        """Expands one spec, or one sharded type, into one for each leaf of the array.

        Flax's sharding functions put a single one in the place of a variable's value.
        """
        q = self.get_raw_value()
        if isinstance(q, QuantizedArray) and isinstance(value, PartitionSpec):
            return partition_specs(q, value)
        if isinstance(q, QuantizedArray) and isinstance(value, jax.ShapeDtypeStruct):
            shardings = partition_specs(q, value.sharding)
            return jax.tree.map(lambda x, on: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on), q, shardings)
        return value


def _sharding_function(q: QuantizedArray, mesh: Mesh | AbstractMesh) -> Callable[[Any, Any], Any]:
    """Returns the function that shards `q`'s leaves.

    Traced arrays are sharded as Flax does it, since under `vmap`, `jax.device_put` would count the mapped axis.
    """
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(q)):
        if mesh.are_all_axes_explicit:
            return jax.sharding.reshard
        if mesh.are_all_axes_auto:
            return jax.lax.with_sharding_constraint
    return jax.device_put
