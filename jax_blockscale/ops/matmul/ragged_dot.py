"""`ragged_dot` and its checks."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_blockscale import checks
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.formats import Format
from jax_blockscale.fusion.program import Program
from jax_blockscale.ops.core import arguments
from jax_blockscale.ops.core.primitive import with_rank
from jax_blockscale.ops.epilogue.api import Epilogue, Product, run
from jax_blockscale.ops.epilogue.output_spec import OutputSpec
from jax_blockscale.ops.matmul.autodiff import differentiable_matmul
from jax_blockscale.ops.matmul.lowering import check_named
from jax_blockscale.ops.matmul.operands_m_grouped import MGroupedOperands
from jax_blockscale.ops.matmul.recipe import Recipe, Training
from jax_blockscale.precision import PrecisionLike
from jax_blockscale.sharding.axes import MeshAxesByDim
from jax_blockscale.sharding.types import gathered


def ragged_dot(
    x: ArrayLike | QuantizedArray,
    w: ArrayLike | QuantizedArray,
    group_sizes: ArrayLike | Sequence[int],
    *,
    group_offset: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    epilogue: Epilogue | None = None,
    input_format: Format | str | None = None,
    out_dtype: DTypeLike | None = None,
    out_format: Format | str | None = None,
    out_tensor_scale: ArrayLike | str | None = None,
    recipe: Recipe | str | None = None,
    key: jax.Array | None = None,
    precision: PrecisionLike = None,
    split_k: int | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    implementation: str | None = None,
) -> Any:
    """`matmul` in which each group of rows has a weight and a bias of its own, as in `lax.ragged_dot`.

    Rows that belong to no local group are zero, whatever `x`, `bias` and `epilogue` hold.

    Args:
        x: `[M, K]`, with the groups one after another.
        w: `[E, K, N]`: the local experts. It is fastest after `prepare`.
        group_sizes: `[E]` integers, or with `group_offset`, those of all groups. They may be traced. A negative size
            counts as zero, and groups are cut off at row M.
        group_offset: the group that `w[0]` belongs to: an integer, or an array of one.
        bias: `[E, N]`, or anything that broadcasts to that.

    The other arguments are `matmul`'s.

    >>> import jax.numpy as jnp, jax_blockscale as jbs
    >>> w = jbs.quantize(jnp.stack([jnp.ones((32, 1)), jnp.full((32, 1), 2.0)]), "mxfp4", axis=1)
    >>> ragged_dot(jnp.ones((4, 32)), w, jnp.array([1, 2]))[:, 0]
    Array([32., 64., 64.,  0.], dtype=float32)
    """
    x, w = arguments.operand(x, "x", contracted=-1), arguments.operand(w, "w", contracted=-2)
    if x.ndim != 2 or w.ndim != 3 or x.shape[-1] != w.shape[-2]:
        raise ValueError(f"x must be [M, K] and w [E, K, N], but their shapes are {x.shape} and {w.shape}")
    sizes = checks.index_array(group_sizes, "group_sizes")
    if sizes.ndim != 1 or len(sizes) < len(w) or (group_offset is None and len(sizes) > len(w)):
        raise ValueError(
            f"group_sizes has shape {sizes.shape}, but w has {len(w)} experts; give a size for each, or those of all "
            "groups with a group_offset"
        )
    checks.countable(len(x), "rows in x")
    checks.countable(len(sizes), "group_sizes")
    options = arguments.options(x, input_format, precision, split_k, implementation)
    output_spec = OutputSpec.checked(x.dtype, out_dtype, out_format, out_tensor_scale)
    bias = None if bias is None else checked_bias(bias, (len(w), w.shape[-1]), "bias")
    operands = MGroupedOperands(x, w, bias, options, gathered(sizes), checked_offset(group_offset))
    training = Training.checked(recipe, key, {"x": x, "w": w}, input_format)
    return multiply(operands, epilogue, output_spec, training, arguments.checked_out_sharding(out_sharding, 2, (x, w)))


def checked_bias(bias: ArrayLike, shape: tuple[int, int], argument: str) -> jax.Array:
    bias = checks.coefficients(bias, argument)
    if not arguments.broadcasts_to(bias.shape, shape):
        raise ValueError(f"{argument} has shape {bias.shape}, which does not broadcast to [experts, columns] = {shape}")
    return bias


def checked_offset(group_offset: ArrayLike | None) -> jax.Array:
    offset = checks.index_array(np.int32(0) if group_offset is None else group_offset, "group_offset")
    if offset.shape not in ((), (1,)):
        raise ValueError(f"group_offset must be one integer, but its shape is {offset.shape}")
    return offset.reshape(())


def multiply(
    operands: MGroupedOperands,
    epilogue: Epilogue | None,
    output_spec: OutputSpec,
    training: Training | None = None,
    out_mesh_axes: MeshAxesByDim | None = None,
) -> Any:
    """`ragged_dot` on checked arguments."""
    if operands.options.input_format is Format.FP8_128X128:  # its blocks would span groups, and rows that are in none
        operands = dataclasses.replace(
            operands, options=dataclasses.replace(operands.options, input_format=Format.FP8_1X128)
        )
    product = Product.bound_by(_bind, (operands, training), operands.shape, out_mesh_axes, get_row_mask=_row_mask)
    return run(epilogue, product, output_spec, operands.options.implementation)


@jax.jit
def _row_mask(inputs: tuple[MGroupedOperands, Training | None]) -> jax.Array:
    return inputs[0].row_mask()


@functools.partial(jax.jit, static_argnames=("program", "out_mesh_axes"))
def _bind(
    inputs: tuple[MGroupedOperands, Training | None],
    epilogue_operands: Sequence[jax.Array],
    program: Program,
    out_mesh_axes: MeshAxesByDim | None,
) -> Any:
    operands, training = inputs
    if training is None:
        check_named(operands)
    bias, *epilogue_operands = (with_rank(array, 2) for array in (operands.bias, *epilogue_operands))
    return differentiable_matmul(
        dataclasses.replace(operands, bias=bias), training, epilogue_operands, program, out_mesh_axes or ()
    )
