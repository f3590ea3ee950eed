"""`matmul`: its checks, and its primitive."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_blockscale import checks
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends import registry
from jax_blockscale.backends.interface import MatmulOptions
from jax_blockscale.ops import matmul_lowering
from jax_blockscale.ops.matmul_lowering import Operand
from jax_blockscale.ops.primitive import Operation


def matmul(
    x: ArrayLike | QuantizedArray,
    w: ArrayLike | QuantizedArray,
    *,
    bias: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    precision: str | lax.Precision | None = None,
    split_k: int | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`x @ w + bias`, summed in float32. Shapes and broadcasting are those of `jnp.matmul`.

    Args:
        x: `[..., M, K]`, plain or quantized along K.
        w: `[..., K, N]`, plain or quantized along K. It is fastest after `prepare`.
        bias: anything that broadcasts to the result. One value a column is added inside the kernel.
        out_dtype: bfloat16, float16 or float32; by default `x.dtype`.
        precision: "highest" promises the tighter error bound for every type of `x`.
        split_k: how many blocks of a GPU kernel share each sum; None chooses. CPUs never split a sum.
        implementation: "sm90", "cpu" or "reference"; None takes the best. A named one that cannot run raises.

    >>> import jax_blockscale as jbs
    >>> w = jbs.prepare(jbs.quantize(jnp.ones((64, 2)), "mxfp4", axis=0))
    >>> matmul(jnp.ones((1, 64), jnp.bfloat16), w, bias=jnp.array([0.0, 1.0]))
    Array([[64, 65]], dtype=bfloat16)
    """
    x, w = _operand(x, "x", contracted=-1), _operand(w, "w", contracted=-2)
    bias = None if bias is None else checks.float_array(bias, "bias")
    if precision not in (None, "default", "high", "highest", *lax.Precision):
        raise ValueError(f'precision={precision!r} must be None, "default", "high", "highest" or a lax.Precision')
    if split_k is not None and checks.integer(split_k, "split_k") < 1:
        raise ValueError(f"split_k={split_k} must be at least 1, or None")
    registry.check_built(implementation, "implementation")
    out_dtype = x.dtype if out_dtype is None else checks.float_dtype(out_dtype, "out_dtype")
    return multiply(x, w, bias, MatmulOptions(out_dtype, None if split_k is None else int(split_k), implementation))


@functools.partial(jax.jit, static_argnames="options")
def multiply(x: Operand, w: Operand, bias: jax.Array | None, options: MatmulOptions) -> jax.Array:
    """Brings the operands to one rank and binds the primitive."""
    shape = _result_shape(x.shape, w.shape)
    if bias is not None and not _broadcasts_to(bias.shape, shape):
        raise ValueError(f"bias has shape {bias.shape}, which does not broadcast to the result's {shape}")

    # A vector is a matrix of one row or column, which the result then drops.
    dropped = [axis for axis, operand in ((-2, x), (-1, w)) if operand.ndim == 1]
    rank = len(shape) + len(dropped)
    if bias is not None:
        bias = jnp.expand_dims(_with_rank(bias, len(shape)), dropped)
    x, w = _with_rank(x, rank), _with_rank(w[None].mT if w.ndim == 1 else w, rank)

    matmul_lowering.check_named(x, w, options)
    x, w = (lax.stop_gradient(operand) if isinstance(operand, QuantizedArray) else operand for operand in (x, w))
    return _matmul(x, w, bias, options=options).reshape(shape)


def _result(x: Operand, w: Operand, bias: jax.Array | None, options: MatmulOptions) -> jax.ShapeDtypeStruct:
    shape = jnp.broadcast_shapes(_result_shape(x.shape, w.shape), () if bias is None else bias.shape)
    return jax.ShapeDtypeStruct(shape, options.out_dtype)


_matmul = Operation("matmul", _result, matmul_lowering.implement)


def _operand(value: Any, argument: str, contracted: int) -> Operand:
    operand = value if isinstance(value, QuantizedArray) else checks.float_array(value, argument)
    if operand.ndim == 0:
        raise ValueError(f"{argument} must have at least one axis, but it is a scalar")
    if isinstance(operand, QuantizedArray) and operand.ndim > 1 and operand.axis != contracted:
        raise ValueError(
            f"{argument} of shape {operand.shape} is blocked along axis {operand.axis}, but matmul contracts axis "
            f"{contracted}; pass {argument}.mT if it is stored transposed, or quantize it with axis={contracted}"
        )
    return operand


def _result_shape(x: tuple[int, ...], w: tuple[int, ...]) -> tuple[int, ...]:
    if x[-1] != (k := w[-2] if len(w) > 1 else w[0]):
        raise ValueError(f"x of shape {x} has K = {x[-1]}, but w of shape {w} has K = {k}")
    try:
        batch = jnp.broadcast_shapes(x[:-2], w[:-2])
    except ValueError:
        raise ValueError(f"the batch axes of x {x} and w {w} do not broadcast") from None
    return (*batch, *x[-2:-1], *w[1:][-1:])


def _broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    return len(shape) <= len(target) and all(n in (1, m) for n, m in zip(shape[::-1], target[::-1], strict=False))


def _with_rank(operand: Any, rank: int) -> Any:
    return jax.tree.map(lambda leaf: leaf.reshape((1,) * (rank - operand.ndim) + leaf.shape), operand)
