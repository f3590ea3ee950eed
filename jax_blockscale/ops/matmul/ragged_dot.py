"""Defines `ragged_dot`, the M-grouped matmul, which checks its arguments and binds the primitive."""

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
from jax_blockscale.ops.core.autodiff import without_copies
from jax_blockscale.ops.core.primitive import with_rank
from jax_blockscale.ops.core.saveable import StandIn
from jax_blockscale.ops.epilogue.api import Epilogue, check_callable
from jax_blockscale.ops.epilogue.output_spec import OutputSpec
from jax_blockscale.ops.matmul.autodiff import matmul_with_recipe
from jax_blockscale.ops.matmul.operands_m_grouped import MGroupedOperands
from jax_blockscale.ops.matmul.primitive import bind_matmul
from jax_blockscale.ops.matmul.producer import MatmulProducer
from jax_blockscale.ops.matmul.prologue import PrologueFunction, after_prologue
from jax_blockscale.ops.matmul.recipe import Recipe, Training
from jax_blockscale.precision import PrecisionLike
from jax_blockscale.sharding.axes import MeshAxesByDim
from jax_blockscale.sharding.types import gathered, resharded


def ragged_dot(
    x: ArrayLike | QuantizedArray,
    w: ArrayLike | QuantizedArray,
    group_sizes: ArrayLike | Sequence[int],
    *,
    group_offset: ArrayLike | None = None,
    prologue: PrologueFunction | None = None,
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
    """Computes a `matmul` in which each group of rows has a weight and a bias of its own, as in `lax.ragged_dot`.

    Rows that belong to no local group are zero, whatever `x`, `bias` and `epilogue` hold.

    Args:
        x: `[M, K]`, with the groups one after another.
        w: `[E, K, N]`: the local experts. Quantized ones are fastest after `prepare`, and plain ones in bfloat16.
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

    def run(w: Any, x: Any) -> Any:
        x, w = arguments.operand(x, "x", contracted=-1), arguments.operand(w, "w", contracted=-2)
        if x.ndim != 2 or w.ndim != 3 or x.shape[-1] != w.shape[-2]:
            raise ValueError(f"x must be [M, K] and w [E, K, N], but their shapes are {x.shape} and {w.shape}")
        sizes = checks.index_array(group_sizes, "group_sizes")
        if sizes.ndim != 1 or len(sizes) < len(w) or (group_offset is None and len(sizes) > len(w)):
            raise ValueError(
                f"group_sizes has shape {sizes.shape}, but w has {len(w)} experts; give a size for each, or those of "
                "all groups with a group_offset"
            )
        checks.countable(len(x), "rows in x")
        checks.countable(len(sizes), "group_sizes")
        options = arguments.options(x, input_format, precision, split_k, implementation)
        output_spec = OutputSpec.checked(x.dtype, out_dtype, out_format, out_tensor_scale)
        offsets = None if bias is None else checked_bias(bias, (len(w), w.shape[-1]), "bias")
        operands = MGroupedOperands(x, w, offsets, options, gathered(sizes), checked_offset(group_offset))
        training = Training.checked(recipe, key, {"x": x, "w": w}, input_format)
        out_mesh_axes = arguments.checked_out_sharding(out_sharding, 2, (x, w))
        check_callable(epilogue)
        return multiply(operands, epilogue, output_spec, training, out_mesh_axes)

    return after_prologue(prologue, x, functools.partial(run, w))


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
    """Runs `ragged_dot` on arguments that have been checked."""
    operands = operands.with_input_format(operands.options.input_format)
    return _RaggedDotProducer(operands, training, out_mesh_axes).run(epilogue, output_spec)


def _without_epilogue(
    operands: MGroupedOperands, training: Training | None, out_mesh_axes: MeshAxesByDim | None, dtype: np.dtype
) -> jax.Array:
    (y,) = _bind(operands, training, out_mesh_axes, Program.cast(dtype), ())
    return y if out_mesh_axes is None else resharded(y, out_mesh_axes)


@functools.partial(jax.jit, static_argnames=("out_mesh_axes", "program"))
def _bind(
    operands: MGroupedOperands,
    training: Training | None,
    out_mesh_axes: MeshAxesByDim | None,
    program: Program,
    epilogue_operands: Sequence[jax.Array],
) -> Any:
    """Gives the bias and the epilogue's operands two axes, and binds the primitive."""
    bias, *epilogue_operands = (with_rank(array, 2) for array in (operands.bias, *epilogue_operands))
    operands = dataclasses.replace(operands, bias=bias)
    if training is not None:
        return matmul_with_recipe(operands, epilogue_operands, program, out_mesh_axes or (), training)
    return without_copies(
        lambda: bind_matmul(operands.with_quantized_as_constant(), epilogue_operands, program, out_mesh_axes or ())
    )


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["operands", "training"], meta_fields=["out_mesh_axes"]
)
@dataclasses.dataclass(frozen=True)
class _RaggedDotProducer(MatmulProducer):
    operands: MGroupedOperands

    @property
    def shape(self) -> tuple[int, ...]:
        return self.operands.shape

    def stand_in(self) -> StandIn:
        x, w = self.operands.x, self.operands.w
        return StandIn.of_batched(len(w), len(x), x.shape[-1], w.shape[-1], x.dtype)

    def fused(self, program: Program, epilogue_operands: Sequence[Any]) -> Sequence[Any]:
        return _bind(self.operands, self.training, self.out_mesh_axes, program, epilogue_operands)

    def unfused(self, dtype: np.dtype) -> jax.Array:
        return _without_epilogue(self.operands, self.training, self.out_mesh_axes, dtype)

    def row_mask(self) -> jax.Array:
        return _row_mask(self.operands)


_row_mask = jax.jit(MGroupedOperands.row_mask)
