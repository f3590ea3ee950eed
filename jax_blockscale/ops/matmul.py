"""`matmul`: its checks, and its primitive."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_blockscale import checks
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.interface import MatmulOptions
from jax_blockscale.formats import Format
from jax_blockscale.fusion.program import Program
from jax_blockscale.ops import arguments, matmul_lowering
from jax_blockscale.ops.call import Call, Operand
from jax_blockscale.ops.ending import Ending
from jax_blockscale.ops.epilogue import Epilogue, Product, run
from jax_blockscale.ops.epilogue_lowering import whole_shape
from jax_blockscale.ops.primitive import Operation, Site, with_rank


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
    precision: str | lax.Precision | None = None,
    split_k: int | None = None,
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
        precision: "highest" promises the tighter error bound for every type of `x`.
        split_k: how many blocks of a GPU kernel share each sum; None chooses. CPUs never split a sum.
        implementation: "sm90", "cpu" or "reference"; None takes the best. A named one that cannot run raises.

    >>> import jax_blockscale as jbs
    >>> w = jbs.prepare(jbs.quantize(jnp.ones((64, 2)), "mxfp4", axis=0))
    >>> matmul(jnp.ones((1, 64), jnp.bfloat16), w, bias=jnp.array([0.0, 1.0]))
    Array([[64, 65]], dtype=bfloat16)
    >>> matmul(jnp.ones((1, 64), jnp.bfloat16), w, epilogue=jbs.swiglu, out_format="mxfp8")
    QuantizedArray(mxfp8_e4m3, shape=(1, 1), axis=-1, dtype=bfloat16, nbytes=33)
    """
    x, w = arguments.operand(x, "x", contracted=-1), arguments.operand(w, "w", contracted=-2)
    bias = None if bias is None else checks.float_array(bias, "bias")
    options = arguments.options(x, input_format, precision, split_k, implementation)
    ending = Ending.checked(x.dtype, out_dtype, out_format, out_tensor_scale)
    return multiply(x, w, bias, epilogue, ending, options)


def multiply(
    x: Operand, w: Operand, bias: jax.Array | None, epilogue: Epilogue | None, ending: Ending, options: MatmulOptions
) -> Any:
    """`matmul` on checked arguments."""
    shape = _result_shape(x.shape, w.shape)
    if bias is not None and not arguments.broadcasts_to(bias.shape, shape):
        raise ValueError(f"bias has shape {bias.shape}, which does not broadcast to the result's {shape}")
    kernel = functools.partial(_bind, x, w, bias, options=options)
    if epilogue is None and ending.format is None:  # nothing to trace
        return kernel((), Program.cast(ending.dtype))[0].reshape(shape)
    product = Product(kernel, (x, w, bias), _with_dropped_axes(shape, x, w), _dropped_axes(x, w))
    return run(epilogue, product, ending, options.implementation)


@functools.partial(jax.jit, static_argnames=("program", "options"))
def _bind(
    x: Operand,
    w: Operand,
    bias: jax.Array | None,
    operands: Sequence[jax.Array],
    program: Program,
    options: MatmulOptions,
) -> Any:
    """Brings all operands to one rank and binds the primitive."""
    dropped, kept = _dropped_axes(x, w), len(_result_shape(x.shape, w.shape))
    if bias is not None:
        bias = jnp.expand_dims(with_rank(bias, kept), dropped)
    w = w[None].mT if w.ndim == 1 else w
    x, w, *operands = (with_rank(operand, kept + len(dropped)) for operand in (x, w, *operands))

    matmul_lowering.check_named(Call(x, w, bias, options))
    return _matmul(*map(arguments.as_constant, (x, w)), bias, *operands, program=program, options=options)


def _result(
    x: Operand, w: Operand, bias: jax.Array | None, *operands: jax.Array, program: Program, options: MatmulOptions
) -> Any:
    return program.result_types(whole_shape(_result_shape(x.shape, w.shape), jax.tree.leaves((bias, operands))))


def _implement(
    x: Operand,
    w: Operand,
    bias: jax.Array | None,
    *operands: jax.Array,
    program: Program,
    options: MatmulOptions,
    site: Site,
) -> Any:
    return matmul_lowering.implement(Call(x, w, bias, options), operands, program, site)


_matmul = Operation("matmul", _result, _implement, instead="multiply by dequantize(w) or fake_quantize(w)")


def _dropped_axes(x: Operand, w: Operand) -> list[int]:
    """A vector is a matrix of one row or column, which the result then drops."""
    return [axis for axis, operand in ((-2, x), (-1, w)) if operand.ndim == 1]


def _with_dropped_axes(shape: tuple[int, ...], x: Operand, w: Operand) -> tuple[int, ...]:
    dropped, sizes = _dropped_axes(x, w), iter(shape)
    return tuple(1 if axis in dropped else next(sizes) for axis in range(-len(shape) - len(dropped), 0))


def _result_shape(x: tuple[int, ...], w: tuple[int, ...]) -> tuple[int, ...]:
    if x[-1] != (k := w[-2] if len(w) > 1 else w[0]):
        raise ValueError(f"x of shape {x} has K = {x[-1]}, but w of shape {w} has K = {k}")
    try:
        batch = jnp.broadcast_shapes(x[:-2], w[:-2])
    except ValueError:
        raise ValueError(f"the batch axes of x {x} and w {w} do not broadcast") from None
    return (*batch, *x[-2:-1], *w[1:][-1:])
