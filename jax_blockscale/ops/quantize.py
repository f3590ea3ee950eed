"""`quantize`, `dequantize` and `fake_quantize`."""

import functools
from typing import Any, NoReturn

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_blockscale import checks
from jax_blockscale.array import tensor_scale as tensor_scales
from jax_blockscale.array.packed import Packed
from jax_blockscale.array.quantized import QuantizedArray, check_quantized
from jax_blockscale.formats import SPECS, Format, as_format
from jax_blockscale.reference import dequantize as reference_dequantize
from jax_blockscale.reference import quantize as reference_quantize


def quantize(
    x: ArrayLike,
    format: Format | str,
    *,
    axis: int = -1,
    scale_rule: str | None = None,
    tensor_scale: ArrayLike | str | None = None,
    key: jax.Array | None = None,
) -> QuantizedArray:
    """Quantizes `x` in blocks along `axis`, which is one of the last two and may have any length.

    Args:
        x: a bfloat16, float16 or float32 array.
        format: a `Format` or its name.
        axis: the axis that a matmul will contract: 0 for a `[K, N]` weight.
        scale_rule: for MX formats "rceil" (default), "floor", "even" or "mse"; for `nvfp4` "nearest"
            (default) or "mse".
        tensor_scale: `nvfp4`'s multiplier. By default amax / 2688 of each matrix; "row" for one a row; or given.
        key: a PRNG key, to round stochastically and not to the nearest.

    >>> quantize(np.ones((64, 8), np.float32), "mxfp4", axis=0)
    QuantizedArray(mxfp4, shape=(64, 8), axis=-2, dtype=float32, nbytes=272)
    """
    x, format = checks.float_array(x, "x"), as_format(format)
    spec = SPECS[format]
    if x.ndim < (needed := 1 if spec.block_rows == 1 else 2):
        raise ValueError(f"x needs at least {needed} axes for {format}, but its shape is {x.shape}")
    axis = checks.integer(axis, "axis")
    if (from_end := axis - x.ndim if axis >= 0 else axis) not in (-1, -2)[: x.ndim]:
        raise ValueError(f"axis={axis} must be one of the last two axes of x, whose shape is {x.shape}")

    rule = spec.scale.rules[0] if scale_rule is None else scale_rule
    if rule not in spec.scale.rules:
        raise ValueError(f"scale_rule={scale_rule!r} does not apply to {format}; use {' or '.join(spec.scale.rules)}")
    tensor_scales.refuse_unless_used(tensor_scale, format)
    tensor_scales.check_choice(tensor_scale)
    rows_shape = x.shape[:-1] if from_end == -1 else (*x.shape[:-2], x.shape[-1])
    given = tensor_scales.per_row(tensor_scale, rows_shape) if tensor_scales.is_given(tensor_scale) else None
    _check_key(key)

    packed = _quantize(format, from_end, rule, isinstance(tensor_scale, str), x, given, key)
    return QuantizedArray._wrap(packed, format, length=x.shape[from_end], axis=from_end, dtype=x.dtype)


def dequantize(q: QuantizedArray, dtype: DTypeLike | None = None) -> jax.Array:
    """The values of `q` as a plain array, by default of the dtype that it was made from."""
    q = check_quantized(q)
    return _dequantize(q, q.dtype if dtype is None else checks.float_dtype(dtype, "dtype"))


def fake_quantize(x: ArrayLike, format: Format | str, **options: Any) -> jax.Array:
    """`dequantize(quantize(x, format, **options))`, with the gradient passed straight through to `x`."""
    x = checks.float_array(x, "x")
    if isinstance(options.get("tensor_scale"), jax.core.Tracer):
        options["tensor_scale"] = lax.stop_gradient(options["tensor_scale"])
    return _straight_through(x, dequantize(quantize(lax.stop_gradient(x), format, **options)))


def _check_key(key: Any) -> None:
    dtype = getattr(key, "dtype", None)
    is_key = dtype is not None and (jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) or dtype == np.uint32)
    if key is not None and not is_key:
        raise TypeError(f"key must come from jax.random.key, not be {key!r}")


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2, 3))
@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _quantize(
    format: Format, axis: int, rule: str, by_row: bool, x: jax.Array, given: jax.Array | None, key: jax.Array | None
) -> Packed:
    return reference_quantize.quantize(x if axis == -1 else x.mT, SPECS[format], rule, "row" if by_row else given, key)


@_quantize.defjvp
def _refuse_derivative(*_: Any) -> NoReturn:
    raise TypeError("quantize has no derivative; use fake_quantize to pass it straight through, or stop_gradient")


@functools.partial(jax.jit, static_argnums=1)
def _dequantize(q: QuantizedArray, dtype: np.dtype) -> jax.Array:
    return reference_dequantize.dequantize(lax.stop_gradient(q)).astype(dtype)


@jax.custom_jvp
def _straight_through(x: jax.Array, value: jax.Array) -> jax.Array:
    return value


_straight_through.defjvp(lambda primals, tangents: (_straight_through(*primals), tangents[0]))
