"""This module defines dequantization in plain JAX."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.array import storage
from jax_blockscale.array.exponents import power_of_two, row_lift
from jax_blockscale.array.packed import Packed, merge_last, scales_by_row, unpack_codes
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.formats import E4M3, E8M0_BIAS, E8M0_NAN, SPECS, Format
from jax_blockscale.reference import elements, exact


def dequantize(q: QuantizedArray, limit: float = math.inf) -> jax.Array:
    """Returns the float32 values of `q`, each rounded once.

    Values that quantizing may have rounded up past `limit` saturate there. Rounding at most doubles a value.
    """
    packed = storage.unprepare_local(q).to_packed()

    def scaled(fraction: float) -> jax.Array:
        values = _block_scaled(q, packed, fraction=fraction)
        return values if packed.tensor_scale is None else values * packed.tensor_scale[..., None]

    values = scaled(1)
    if limit < math.inf:
        is_rounded_past = (jnp.abs(values) > limit) & (jnp.abs(scaled(0.5)) <= limit)
        values = jnp.where(is_rounded_past, jnp.copysign(limit, values), values)
    return values if q.axis == -1 else values.mT


def factor(q: QuantizedArray) -> tuple[jax.Array, jax.Array]:
    """Factors `q` into values that are safe to multiply, and a float32 scale that is constant along the blocked axis.

    The values leave out the tensor scale, and any power of two that would make them subnormal.
    """
    packed, spec = storage.unprepare_local(q).to_packed(), SPECS[q.format]
    lift = row_lift(packed.scales, spec.element) if spec.is_mx else jnp.zeros(packed.data.shape[:-1], jnp.int32)
    lift = lift[..., None]
    values = _block_scaled(q, packed, lift).astype(factored_dtype(q.format))
    scale = power_of_two(-lift) if packed.tensor_scale is None else packed.tensor_scale[..., None]
    return (values, scale) if q.axis == -1 else (values.mT, scale.mT)


def factored_dtype(format: Format) -> np.dtype:
    """Returns the dtype of `factor`'s values. A code times a one-byte scale is exact in bfloat16."""
    return np.dtype(jnp.bfloat16 if SPECS[format].scale.value.itemsize == 1 else jnp.float32)


def _block_scaled(q: QuantizedArray, packed: Packed, lift: jax.Array | int = 0, fraction: float = 1) -> jax.Array:
    """Returns each element times `fraction`, its block's scale and, for MX, 2^lift, with the blocked axis last."""
    spec, length = SPECS[q.format], q.shape[q.axis]
    codes = unpack_codes(packed.data, spec.element.bits)
    values = elements.decode(codes, spec.element).reshape(
        *codes.shape[:-1], spec.blocks(length), spec.block_length(length)
    )
    if packed.zero_points is not None:
        values -= packed.zero_points[..., None].astype(jnp.float32)
    values *= fraction

    if spec.is_mx:
        values = exact.times_two_to(values, (packed.scales.astype(jnp.int32) - E8M0_BIAS + lift)[..., None])
        values = jnp.where(packed.scales[..., None] == E8M0_NAN, jnp.nan, values)
    elif spec.has_tensor_scale:
        values *= elements.decode(packed.scales, E4M3)[..., None]
    else:
        scales = exact.from_bits(exact.to_bits(packed.scales))
        values *= scales_by_row(scales, spec.block_rows, codes.shape[-2] if codes.ndim > 1 else 1)[..., None]
    return merge_last(values)[..., :length]
