"""`QuantizedParam`."""

from typing import Any

import jax
from flax import nnx
from flax.nnx.spmd import get_var_pspec
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_blockscale.array.quantized import QuantizedArray, check_quantized
from jax_blockscale.ops.placement import device_put, partition_specs


class QuantizedParam(nnx.Variable[QuantizedArray]):
    """A frozen `QuantizedArray`. It is not an `nnx.Param`, so optimizers and `nnx.grad` leave it alone.

    A sharding annotation describes the array's own shape. `nnx.get_partition_spec` and `nnx.eval_shape` turn it into
    one for each leaf.
    """

    def __init__(self, value: QuantizedArray, *, eager_sharding: bool | None = None, **metadata: Any) -> None:
        # Flax would give every leaf the same spec.
        super().__init__(check_quantized(value, "value"), eager_sharding=False, **metadata)
        is_eager = nnx.using_eager_sharding() if eager_sharding is None else eager_sharding
        mesh = self.get_metadata("mesh", None) or jax.sharding.get_abstract_mesh()
        if is_eager and self.get_metadata("out_sharding", None) and not mesh.empty:
            spec: Any = get_var_pspec(self)
            sharding = spec if isinstance(mesh, AbstractMesh) else NamedSharding(mesh, spec)
            value = device_put(value, sharding)
            if mesh.are_all_axes_auto:  # under jit, device_put only pads the shards
                value = jax.lax.with_sharding_constraint(value, partition_specs(value, sharding))
            self.set_raw_value(value)

    def replace(self, *args: Any, **metadata: Any) -> Any:
        return super().replace(*map(self._for_each_leaf, args), **metadata)

    def set_value(self, value: Any, **options: Any) -> None:
        super().set_value(self._for_each_leaf(value), **options)

    def _for_each_leaf(self, value: Any) -> Any:
        """Flax's sharding functions put one spec, or one sharded type, in the place of a variable's value."""
        q = self.get_raw_value()
        if isinstance(q, QuantizedArray) and isinstance(value, PartitionSpec):
            return partition_specs(q, value)
        if isinstance(q, QuantizedArray) and isinstance(value, jax.ShapeDtypeStruct):
            shardings = partition_specs(q, value.sharding)
            return jax.tree.map(lambda x, on: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on), q, shardings)
        return value
