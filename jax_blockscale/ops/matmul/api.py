"""Defines `matmul`, which checks its arguments, broadcasts them to one rank, and binds the primitive."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_blockscale import _compat, checks
from jax_blockscale.array import quantized
from jax_blockscale.array.quantized import Operand, QuantizedArray
from jax_blockscale.backends.interface import MatmulOptions
from jax_blockscale.formats import Format
from jax_blockscale.fusion.program import Program
from jax_blockscale.ops.core import arguments
from jax_blockscale.ops.core.autodiff import without_copies
from jax_blockscale.ops.core.primitive import with_rank
from jax_blockscale.ops.core.saveable import StandIn
from jax_blockscale.ops.epilogue.api import Epilogue, check_callable
from jax_blockscale.ops.epilogue.output_spec import OutputSpec
from jax_blockscale.ops.matmul.autodiff import matmul_with_recipe
from jax_blockscale.ops.matmul.operands import MatmulOperands
from jax_blockscale.ops.matmul.primitive import bind_matmul
from jax_blockscale.ops.matmul.producer import MatmulProducer
from jax_blockscale.ops.matmul.prologue import PrologueFunction, after_prologue
from jax_blockscale.ops.matmul.recipe import Recipe, Training
from jax_blockscale.precision import PrecisionLike
from jax_blockscale.sharding.axes import MeshAxesByDim
from jax_blockscale.sharding.types import resharded


def matmul(
    x: ArrayLike | QuantizedArray,
    w: ArrayLike | QuantizedArray,
    *,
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
    """Computes `epilogue(prologue(x) @ w + bias)` in float32. Shapes and broadcasting are those of `jnp.matmul`.

    Args:
        x: `[..., M, K]`, plain or quantized along K.
        w: `[..., K, N]`, plain or quantized along K. It is fastest after `prepare`.
        prologue: any JAX function of `x`, such as a norm, whose result takes the place of `x`. It may close over
            arrays. On an NVIDIA GPU, element-wise work and sums or maxima along K run in the matmul's own call.
        bias: anything that broadcasts to `x @ w`.
        epilogue: any JAX function of the whole `x @ w + bias`. It may close over arrays and return several. What is
            element-wise runs inside a GPU's kernel, and the rest after it; `explain` tells which.
        input_format: quantizes a plain `x` along K first, by the format's default rule and with any tensor scale
            taken for each row. Some pairs of formats then run on 8-bit tensor cores: tell `prepare` too.
        out_dtype: what floating-point results are cast to: bfloat16, float16 or float32; by default `x.dtype`.
        out_format: quantizes those results along their last axis instead, as `quantize` would their float32
            values. They become `QuantizedArray`s whose `dtype` is `out_dtype`.
        out_tensor_scale: `quantize`'s `tensor_scale`, for "nvfp4". Giving values saves a second pass.
        recipe: "mxfp8", "fp8", "nvfp4", "mxfp4" or a `Recipe`. It quantizes two plain operands for training, in the
            forward matmul and in both its gradients, dgrad and wgrad.
        key: for a recipe that rounds stochastically. It should differ by step and by layer.
        precision: as in `lax.dot_general`, and by default `jax.default_matmul_precision`. "highest" keeps quantized
            activations off FP8 tensor cores. `lax.DotAlgorithmPreset.BF16_BF16_F32` rounds plain operands to bfloat16,
            which is faster.
        split_k: how many thread blocks of a GPU kernel share the K of each tile; None chooses. CPUs never split K.
        out_sharding: how the epilogue's input is sharded over explicit mesh axes. A sum over shards of K is
            replicated by default.
        implementation: None takes the best of "sm90", "sm80", "cpu" and "reference". "sm100", "sm120" and "gfx950"
            run only if named. One that cannot run raises.

    >>> import jax_blockscale as jbs
    >>> w = jbs.prepare(jbs.quantize(jnp.ones((64, 2)), "mxfp4", axis=0))
    >>> matmul(jnp.ones((1, 64), jnp.bfloat16), w, bias=jnp.array([0.0, 1.0]))
    Array([[64, 65]], dtype=bfloat16)
    >>> matmul(jnp.ones((1, 64), jnp.bfloat16), w, epilogue=jbs.swiglu, out_format="mxfp8")
    QuantizedArray(mxfp8_e4m3, shape=(1, 1), axis=-1, dtype=bfloat16, nbytes=33)
    """
    weight = arguments.operand(w, "w", contracted=-2)
    offsets = None if bias is None else checks.coefficients(bias, "bias")
    check_callable(epilogue)

    def run(x: Any) -> Any:
        x = arguments.operand(x, "x", contracted=-1)
        options = arguments.options(x, input_format, precision, split_k, implementation)
        output_spec = OutputSpec.checked(x.dtype, out_dtype, out_format, out_tensor_scale)
        training = Training.checked(recipe, key, {"x": x, "w": weight}, input_format)
        mesh_axes = arguments.checked_out_sharding(out_sharding, len(_result_shape(x.shape, weight.shape)), (x, weight))
        return multiply(x, weight, offsets, epilogue, output_spec, options, training, mesh_axes)

    return after_prologue(prologue, x, run)


def multiply(
    x: Operand,
    w: Operand,
    bias: jax.Array | None,
    epilogue: Epilogue | None,
    output_spec: OutputSpec,
    options: MatmulOptions,
    training: Training | None = None,
    out_mesh_axes: MeshAxesByDim | None = None,
) -> Any:
    """Runs `matmul` on arguments that have each been checked. A quantized one may still have a view."""
    shape = _result_shape(x.shape, w.shape)
    if bias is not None and not arguments.broadcasts_to(bias.shape, shape):
        raise ValueError(f"bias has shape {bias.shape}, which does not broadcast to the result's {shape}")
    operands = MatmulOperands(x, w, bias, options)
    if training is None and not operands.x_format and not operands.w_format and w.ndim > 1:
        operands = operands.with_options(w_is_transposed=_is_transpose(w, w.shape[-2]))
    return _DenseProducer(operands, training, out_mesh_axes).run(epilogue, output_spec)


def _is_transpose(w: Any, k: int) -> bool:
    """Returns whether a plain matrix of `k` rows was traced as the transpose of one that lies in memory.

    A kernel then reads that one. XLA would otherwise copy the weight, since a custom call fixes its operands' layouts.
    """
    match _compat.producer_of(w):
        case "transpose", {"permutation": permutation}, source:
            order = [axis for axis in permutation if source.shape[axis] != 1]
            first = next((i for i in range(1, len(order)) if order[i:] + order[:i] == sorted(order)), 0)
            swaps = first > 0 and math.prod(source.shape[axis] for axis in order[:first]) == k
            return swaps and not _is_transpose(source, w.size // k)
        case "reshape" | "squeeze" | "broadcast_in_dim" | "convert_element_type" | "stop_gradient", _, source:
            return source.size == w.size and _is_transpose(source, k)
    return False


def _without_epilogue(
    operands: MatmulOperands, training: Training | None, out_mesh_axes: MeshAxesByDim | None, dtype: np.dtype
) -> jax.Array:
    (y,) = _bind(operands, training, out_mesh_axes, Program.cast(dtype), ())
    y = lax.squeeze(y, _dropped_axes(operands))
    return y if out_mesh_axes is None else resharded(y, out_mesh_axes)


@functools.partial(jax.jit, static_argnames=("out_mesh_axes", "program"))
def _bind(
    operands: MatmulOperands,
    training: Training | None,
    out_mesh_axes: MeshAxesByDim | None,
    program: Program,
    epilogue_operands: Sequence[jax.Array],
) -> Any:
    """Binds the primitive. The `jit` spares a repeated eager call the work of `_bind_at_one_rank`."""
    bind = functools.partial(_bind_at_one_rank, operands, training, out_mesh_axes, program, epilogue_operands)
    return without_copies(bind) if isinstance(operands.w, QuantizedArray) else bind()


def _bind_at_one_rank(
    operands: MatmulOperands,
    training: Training | None,
    out_mesh_axes: MeshAxesByDim | None,
    program: Program,
    epilogue_operands: Sequence[jax.Array],
) -> Any:
    x, w = arguments.operand(operands.x, "x", contracted=-1), arguments.operand(operands.w, "w", contracted=-2)
    bias, dropped_axes, result_rank = operands.bias, _dropped_axes(operands), len(_result_shape(x.shape, w.shape))
    rank = result_rank + len(dropped_axes)
    out_mesh_axes = () if out_mesh_axes is None else _with_dropped_axes(out_mesh_axes, dropped_axes, ())
    if bias is not None:
        bias = jnp.expand_dims(with_rank(bias, result_rank), dropped_axes)
    w = w[None].mT if w.ndim == 1 else w
    x = x[None] if x.ndim == 1 else x
    x, w, *epilogue_operands = (with_rank(operand, rank) for operand in (x, w, *epilogue_operands))
    operands = MatmulOperands(x, w, bias, operands.options)

    if training is not None:
        training = jax.tree.map(lambda seed: with_rank(seed, rank - 1), training)
        return matmul_with_recipe(operands, epilogue_operands, program, out_mesh_axes, training)
    return bind_matmul(operands.with_quantized_as_constant(), epilogue_operands, program, out_mesh_axes)


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["operands", "training"], meta_fields=["out_mesh_axes"]
)
@dataclasses.dataclass(frozen=True)
class _DenseProducer(MatmulProducer):
    """A `_DenseProducer` holds the operands as the user gave them, so of any ranks."""

    @property
    def shape(self) -> tuple[int, ...]:
        return _with_dropped_axes(_result_shape(self.operands.x.shape, self.operands.w.shape), self.dropped_axes, 1)

    @property
    def dropped_axes(self) -> tuple[int, ...]:
        return _dropped_axes(self.operands)

    def stand_in(self) -> StandIn:
        return StandIn.of_matmul(self.operands.x.shape, self.operands.w.shape, self.operands.x.dtype)

    def fused(self, program: Program, epilogue_operands: Sequence[Any]) -> Sequence[Any]:
        return _bind(self.operands, self.training, self.out_mesh_axes, program, epilogue_operands)

    def unfused(self, dtype: np.dtype) -> jax.Array:
        return _without_epilogue(self.operands, self.training, self.out_mesh_axes, dtype)


def _dropped_axes(operands: MatmulOperands) -> tuple[int, ...]:
    """Returns which of M and N the result lacks: a vector is multiplied as a matrix of one row or one column."""
    return tuple(axis for axis, operand in ((-2, operands.x), (-1, operands.w)) if operand.ndim == 1)


def _with_dropped_axes(items: Sequence[Any], dropped_axes: Sequence[int], filler: Any) -> tuple[Any, ...]:
    """Takes an item for each axis of the result, and inserts `filler` for each dropped axis."""
    remaining, rank = iter(items), len(items) + len(dropped_axes)
    return tuple(filler if axis in dropped_axes else next(remaining) for axis in range(-rank, 0))


def _result_shape(x: tuple[int, ...], w: tuple[int, ...]) -> tuple[int, ...]:
    if x[-1] != (k := w[-2] if len(w) > 1 else w[0]):
        raise ValueError(f"x of shape {x} has K = {x[-1]}, but w of shape {w} has K = {k}")
    try:
        batch = jnp.broadcast_shapes(x[:-2], w[:-2])
    except ValueError:
        raise ValueError(f"the batch axes of x {x} and w {w} do not broadcast") from None
    return (*batch, *x[-2:-1], *w[1:][-1:])


quantized.Operations.matmul = matmul
