"""`matmul`: its checks, and its broadcasting."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_blockscale import checks
from jax_blockscale.array.quantized import Operand, QuantizedArray
from jax_blockscale.backends.interface import MatmulOptions
from jax_blockscale.formats import Format
from jax_blockscale.fusion.program import Program
from jax_blockscale.ops.core import arguments
from jax_blockscale.ops.core.primitive import with_rank
from jax_blockscale.ops.epilogue.api import Epilogue, Product, run
from jax_blockscale.ops.epilogue.output_spec import OutputSpec
from jax_blockscale.ops.matmul.autodiff import differentiable_matmul
from jax_blockscale.ops.matmul.lowering import check_named
from jax_blockscale.ops.matmul.operands import MatmulOperands
from jax_blockscale.ops.matmul.recipe import Recipe, Training
from jax_blockscale.precision import PrecisionLike
from jax_blockscale.sharding.axes import MeshAxesByDim


def matmul(
    x: ArrayLike | QuantizedArray,
    w: ArrayLike | QuantizedArray,
    *,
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
    """`epilogue(x @ w + bias)`, in float32. Shapes and broadcasting are those of `jnp.matmul`.

    Args:
        x: `[..., M, K]`, plain or quantized along K.
        w: `[..., K, N]`, plain or quantized along K. It is fastest after `prepare`.
        bias: anything that broadcasts to the product.
        epilogue: any JAX function of the whole product. It may close over arrays and return several. What is
            element-wise runs inside a GPU's kernel, and the rest after it; `explain` tells which.
        input_format: quantizes a plain `x` along K first, by the format's default rule and with any tensor scale
            taken for each row. Some pairs of formats then run on 8-bit tensor cores: tell `prepare` too.
        out_dtype: what floating-point results are cast to: bfloat16, float16 or float32; by default `x.dtype`.
        out_format: quantizes those results along their last axis instead, as `quantize` would their float32
            values. They become `QuantizedArray`s whose `dtype` is `out_dtype`.
        out_tensor_scale: `quantize`'s `tensor_scale`, for "nvfp4". Giving values saves a second pass.
        recipe: "mxfp8", "fp8", "nvfp4", "mxfp4" or a `Recipe`. It quantizes two plain operands for training, in the
            product and in both its gradients.
        key: for a recipe that rounds stochastically. It should differ by step and by layer.
        precision: as in `lax.dot_general`, and by default `jax.default_matmul_precision`. "highest" keeps quantized
            activations off FP8 tensor cores. `lax.DotAlgorithmPreset.BF16_BF16_F32` rounds plain operands to bfloat16,
            which is faster.
        split_k: how many blocks of a GPU kernel share each sum; None chooses. CPUs never split a sum.
        out_sharding: how the product lies over explicit mesh axes when the epilogue sees it. A sum over shards of K
            is replicated by default.
        implementation: None takes the best of "sm90", "sm80", "cpu" and "reference". "sm100", "sm120" and "gfx950"
            run only if named. One that cannot run raises.

    >>> import jax_blockscale as jbs
    >>> w = jbs.prepare(jbs.quantize(jnp.ones((64, 2)), "mxfp4", axis=0))
    >>> matmul(jnp.ones((1, 64), jnp.bfloat16), w, bias=jnp.array([0.0, 1.0]))
    Array([[64, 65]], dtype=bfloat16)
    >>> matmul(jnp.ones((1, 64), jnp.bfloat16), w, epilogue=jbs.swiglu, out_format="mxfp8")
    QuantizedArray(mxfp8_e4m3, shape=(1, 1), axis=-1, dtype=bfloat16, nbytes=33)
    """
    x, w = arguments.operand(x, "x", contracted=-1), arguments.operand(w, "w", contracted=-2)
    bias = None if bias is None else checks.coefficients(bias, "bias")
    options = arguments.options(x, input_format, precision, split_k, implementation)
    output_spec = OutputSpec.checked(x.dtype, out_dtype, out_format, out_tensor_scale)
    training = Training.checked(recipe, key, {"x": x, "w": w}, input_format)
    out_mesh_axes = arguments.checked_out_sharding(out_sharding, len(_result_shape(x.shape, w.shape)), (x, w))
    return multiply(x, w, bias, epilogue, output_spec, options, training, out_mesh_axes)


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
    """`matmul` on checked arguments."""
    shape, inputs = _result_shape(x.shape, w.shape), (MatmulOperands(x, w, bias, options), training)
    if bias is not None and not arguments.broadcasts_to(bias.shape, shape):
        raise ValueError(f"bias has shape {bias.shape}, which does not broadcast to the result's {shape}")
    product = Product.bound_by(_bind, inputs, _with_dropped_axes(shape, x, w, 1), out_mesh_axes, _dropped_axes(x, w))
    return run(epilogue, product, output_spec, options.implementation)


@functools.partial(jax.jit, static_argnames=("program", "out_mesh_axes"))
def _bind(
    inputs: tuple[MatmulOperands, Training | None],
    epilogue_operands: Sequence[jax.Array],
    program: Program,
    out_mesh_axes: MeshAxesByDim | None,
) -> Any:
    """Brings all operands to one rank and binds the primitive."""
    operands, training = inputs
    x, w, bias = operands.x, operands.w, operands.bias
    dropped, kept = _dropped_axes(x, w), len(_result_shape(x.shape, w.shape))
    out_mesh_axes, rank = (
        () if out_mesh_axes is None else _with_dropped_axes(out_mesh_axes, x, w, ()),
        kept + len(dropped),
    )
    if bias is not None:
        bias = jnp.expand_dims(with_rank(bias, kept), dropped)
    w = w[None].mT if w.ndim == 1 else w
    x, w, *epilogue_operands = (with_rank(operand, rank) for operand in (x, w, *epilogue_operands))

    operands = MatmulOperands(x, w, bias, operands.options)
    if training is None:
        check_named(operands)
    return differentiable_matmul(
        operands,
        jax.tree.map(lambda seed: with_rank(seed, rank - 1), training),
        epilogue_operands,
        program,
        out_mesh_axes,
    )


def _dropped_axes(x: Operand, w: Operand) -> list[int]:
    """A vector is a matrix of one row or column, which the result then drops."""
    return [axis for axis, operand in ((-2, x), (-1, w)) if operand.ndim == 1]


def _with_dropped_axes(items: Sequence[Any], x: Operand, w: Operand, filler: Any) -> tuple[Any, ...]:
    dropped, remaining = _dropped_axes(x, w), iter(items)
    return tuple(filler if axis in dropped else next(remaining) for axis in range(-len(items) - len(dropped), 0))


def _result_shape(x: tuple[int, ...], w: tuple[int, ...]) -> tuple[int, ...]:
    if x[-1] != (k := w[-2] if len(w) > 1 else w[0]):
        raise ValueError(f"x of shape {x} has K = {x[-1]}, but w of shape {w} has K = {k}")
    try:
        batch = jnp.broadcast_shapes(x[:-2], w[:-2])
    except ValueError:
        raise ValueError(f"the batch axes of x {x} and w {w} do not broadcast") from None
    return (*batch, *x[-2:-1], *w[1:][-1:])
