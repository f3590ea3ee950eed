"""Defines `scaled_matmul`, which runs `jax.nn.scaled_matmul` on this package's kernels."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_blockscale import checks
from jax_blockscale.array.from_packed import from_packed
from jax_blockscale.array.packed import merge_last, split_last
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.formats import E8M0_BIAS, E8M0_NAN, SPECS, Format, Scale
from jax_blockscale.ops.matmul.api import matmul
from jax_blockscale.precision import PrecisionLike
from jax_blockscale.reference import exact


def scaled_matmul(
    lhs: ArrayLike,
    rhs: ArrayLike,
    lhs_scales: ArrayLike,
    rhs_scales: ArrayLike,
    preferred_element_type: DTypeLike = jnp.float32,
    *,
    precision: PrecisionLike = None,
    implementation: str | None = None,
) -> jax.Array:
    """Computes `einsum("bmk,bnk->bmn")` of two operands times their block scales, as `jax.nn.scaled_matmul` does.

    An operand whose element type, scale type and block size are those of a format stays packed. Any other is expanded
    to float32. `rhs` is repacked on every call: for a weight, `matmul` on a prepared array is faster.

    Args:
        lhs: `[B, M, K]`, one element an entry.
        rhs: `[B, N, K]`.
        lhs_scales: `[B, M, blocks]`. The block size is `K / blocks`.
        rhs_scales: `[B, N, blocks]`.
        preferred_element_type: the result's dtype: bfloat16, float16 or float32.
        precision: as in `matmul`.
        implementation: as in `matmul`.

    >>> ones, twos = jnp.ones((1, 1, 32), jnp.float8_e4m3fn), jnp.full((1, 1, 1), 2, jnp.float8_e8m0fnu)
    >>> scaled_matmul(ones, ones, twos, twos)
    Array([[[128.]]], dtype=float32)
    """
    dtype = checks.float_dtype(preferred_element_type, "preferred_element_type")
    x, w = _operand(lhs, lhs_scales, "lhs"), _operand(rhs, rhs_scales, "rhs")
    if x.shape[::2] != w.shape[::2]:
        raise ValueError(f"lhs {x.shape} and rhs {w.shape} must have the same B and K, their first and last axes")
    return matmul(x, w.mT, out_dtype=dtype, precision=precision, implementation=implementation)


def _operand(given: Any, given_scales: Any, argument: str) -> jax.Array | QuantizedArray:
    elements, scales = checks.array(given, argument), checks.array(given_scales, f"{argument}_scales")
    if elements.ndim != 3 or scales.ndim != 3 or scales.shape[:2] != elements.shape[:2]:
        raise ValueError(
            f"{argument} must be [B, rows, K] and {argument}_scales [B, rows, blocks], "
            f"but they are {elements.shape} and {scales.shape}"
        )
    k, blocks = elements.shape[-1], scales.shape[-1]
    if k == 0:
        return elements.astype(jnp.float32)
    if blocks == 0 or k % blocks:
        raise ValueError(f"{argument}_scales has {blocks} blocks, which must divide K = {k}")
    if (format := _format_of(elements, scales)) is not None:
        return from_packed(given, scales, format)  # as given: NumPy can view FP6 as bytes, and XLA cannot
    return _expanded(elements, scales)


def _format_of(elements: jax.Array, scales: jax.Array) -> Format | None:
    for format, spec in SPECS.items():
        scale_dtypes = checks.FLOAT_DTYPES if spec.has_float_scales else (spec.scale.value,)
        has_types = elements.dtype == spec.element.dtype and scales.dtype in scale_dtypes
        has_blocks = (
            spec.block_rows == 1 and spec.block_length(elements.shape[-1]) * scales.shape[-1] == elements.shape[-1]
        )
        if has_types and has_blocks and not spec.element.is_integer:  # mxint8's codes are not whole numbers
            return format
    return None


def _expanded(elements: jax.Array, scales: jax.Array) -> jax.Array:
    blocks = split_last(elements.astype(jnp.float32), elements.shape[-1] // scales.shape[-1])
    if scales.dtype != Scale.E8M0.value:
        return merge_last(blocks * scales.astype(jnp.float32)[..., None])
    # The smallest scale is subnormal, and a CPU would flush it.
    bytes = lax.bitcast_convert_type(scales, jnp.uint8).astype(jnp.int32)[..., None]
    return merge_last(jnp.where(bytes == E8M0_NAN, jnp.nan, exact.times_two_to(blocks, bytes - E8M0_BIAS)))
