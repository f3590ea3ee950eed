"""Checks the arguments that `matmul`, `ragged_dot` and `moe` share."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jax_blockscale import checks
from jax_blockscale.array import regroup, storage
from jax_blockscale.array.packed import Packed, pad_to
from jax_blockscale.array.quantized import Operand, QuantizedArray
from jax_blockscale.backends import registry
from jax_blockscale.backends.interface import MatmulOptions
from jax_blockscale.formats import SPECS, Format, as_activation_format
from jax_blockscale.precision import Precision
from jax_blockscale.sharding import types
from jax_blockscale.sharding.axes import MeshAxesByDim, mesh_axes_of_spec


def operand(value: Any, argument: str, contracted: int) -> Operand:
    """Returns `value` as an operand of a matmul that contracts its axis `contracted`. Errors call it `argument`."""
    checked = plain_or_quantized(value, argument)
    if checked.ndim == 0:
        raise ValueError(f"{argument} must have at least one axis, but it is a scalar")
    if not isinstance(checked, QuantizedArray):
        return checked
    contracted = max(contracted, -checked.ndim)
    if (found := regroup.as_vector(checked) if checked.ndim == 1 else as_operand(checked, contracted)) is not None:
        return found
    advice = f"pass {argument}.mT if it is stored transposed" if checked.axis in (-1, -2) else "use einsum"
    raise ValueError(
        f"{argument} of shape {checked.shape} is {regroup.blocks_described(checked)}, but the matmul contracts axis "
        f"{contracted}; {f'{advice}, or ' if regroup.can_regroup(checked) else ''}quantize it with axis={contracted}"
    )


def plain_or_quantized(value: Any, argument: str) -> Operand:
    return value if isinstance(value, QuantizedArray) else checks.float_array(value, argument)


def as_operand(q: QuantizedArray, contracted: int) -> QuantizedArray | None:
    """Returns `q` as a kernel takes it to contract that axis, or None if its blocks run along another."""
    if (matrices := regroup.as_matrices(q, contracted)) is not None or SPECS[q.format].block_rows == 1:
        return matrices
    transposed = regroup.as_matrices(q, -3 - contracted)
    # Regrouping that cuts through square blocks leaves blocks of one row, which serve one axis only.
    return _blocked_along_other_axis(transposed) if transposed is not None and transposed.format == q.format else None


def _blocked_along_other_axis(q: QuantizedArray) -> QuantizedArray:
    """Returns the values of `q` blocked along its other axis. Square blocks serve both, so only their bytes move."""
    (data, scales, _), (*_, rows, length) = q.to_packed(), storage.shape(q)
    packed = Packed(pad_to(data[..., :length].mT, SPECS[q.format].capacity(rows)), scales.mT, None)
    return storage.wrap(packed, q.format, length=rows, axis=-3 - q.axis, dtype=q.dtype)


def options(x: Operand, input_format: Any, precision: Any, split_k: Any, implementation: Any) -> MatmulOptions:
    if split_k is not None and checks.integer(split_k, "split_k") < 1:
        raise ValueError(f"split_k={split_k} must be at least 1, or None")
    registry.check_known(implementation, "implementation")
    return MatmulOptions(
        None if split_k is None else int(split_k),
        implementation,
        input_format=_format_to_take(x, input_format),
        precision=Precision.of(precision),
    )


def checked_out_sharding(out_sharding: Any, rank: int, operands: Any) -> MeshAxesByDim | None:
    """Returns the mesh axes that `out_sharding` gives each of a result's `rank` axes, or None if it is None."""
    if out_sharding is None:
        return None
    spec = out_sharding.spec if isinstance(out_sharding, NamedSharding) else out_sharding
    if not isinstance(spec, PartitionSpec):
        raise TypeError(f"out_sharding must be a PartitionSpec or a NamedSharding, not {type(out_sharding).__name__}")
    if spec.unreduced or spec.reduced or len(spec) > rank:
        raise ValueError(f"out_sharding={spec} must only say how the result's {rank} axes are sharded")
    mesh_axes = mesh_axes_of_spec(spec, rank)
    explicit = types.sizes_of(types.mesh_of([*map(jax.typeof, jax.tree.leaves(operands))]), AxisType.Explicit)
    if any(axis not in explicit for entry in mesh_axes for axis in entry):
        raise ValueError(
            f"out_sharding={spec} may name only the mesh's explicit axes, {tuple(explicit)}; for automatic ones, apply "
            "lax.with_sharding_constraint to the result"
        )
    return mesh_axes


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    return len(shape) <= len(target) and all(n in (1, m) for n, m in zip(shape[::-1], target[::-1], strict=False))


def as_constant(value: Operand) -> Operand:
    """Stops the gradient of a quantized array, and returns a plain array as it is."""
    if not isinstance(value, QuantizedArray):
        return value
    # Integers have no gradient to stop, and a `scan` would keep their copies for its backward pass.
    return jax.tree.map(lambda x: lax.stop_gradient(x) if jnp.issubdtype(x.dtype, jnp.floating) else x, value)


def _format_to_take(x: Operand, input_format: Format | str | None) -> Format | None:
    """Returns the format that `x` is still to be quantized to, if any."""
    format = None if input_format is None else as_activation_format(input_format, "input_format")
    if not isinstance(x, QuantizedArray):
        return format
    if format not in (None, x.format):
        raise ValueError(f"input_format={format} is for a plain x, but x is already {x.format}; leave it out")
    return None
