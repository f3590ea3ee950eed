"""`from_packed` wraps bytes that another tool has quantized."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_blockscale import checks
from jax_blockscale.array import storage
from jax_blockscale.array.packed import Packed, pack_codes, pad_to, unpack_codes
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.array.tensor_scale import refuse_unused_tensor_scale, tensor_scale_per_row
from jax_blockscale.formats import SPECS, Format, Scale, Spec, as_format


def from_packed(
    data: ArrayLike,
    scales: ArrayLike,
    format: Format | str,
    *,
    tensor_scale: ArrayLike | None = None,
    zero_points: ArrayLike | None = None,
    order: ArrayLike | None = None,
    length: int | None = None,
    dtype: DTypeLike = jnp.bfloat16,
) -> QuantizedArray:
    """Builds an array, blocked along its last axis, from element and scale bytes. They are kept as they are.

    Args:
        data: `[..., rows, bytes]` uint8, or one element per entry in the format's own dtype. 4-bit formats
            have the even element in the low nibble; FP6 has four codes in three bytes, little-endian, and its own
            dtype only in a NumPy array. Signed integers are in two's complement.
        scales: `[..., rows, blocks]`, or `[..., ceil(rows / 128), blocks]` for `fp8_128x128`. E8M0 and
            E4M3 scales are uint8 or their own dtype; float32 scales are any float dtype, or E8M0. An integer format's
            are float16 or bfloat16, and stay so.
        format: a `Format` or its name.
        tensor_scale: `nvfp4`'s multiplier: a scalar, one for each matrix or one for each row. Default 1.
        zero_points: what the `uint4` formats subtract from each block's codes: integers from 0 to 15, in the shape of
            `scales`. Traced ones outside that range make their block NaN.
        order: for an integer format whose blocks group columns that are not neighbours, as with GPTQ's `desc_act`:
            `[..., length]`, a permutation for each matrix. Stored column j is column `order[j]` of the array. A traced
            one that is no permutation makes its matrix NaN.
        length: the length of the last axis, if it ends inside the last block of `data`.
        dtype: what `dequantize` returns by default.

    >>> q = from_packed(np.full((1, 16), 0x21, np.uint8), np.full((1, 1), 128, np.uint8), "mxfp4")
    >>> q.shape
    (1, 32)
    """
    format = as_format(format)
    spec, bits = SPECS[format], SPECS[format].element.bits
    dtype = checks.float_dtype(dtype, "dtype")
    refuse_unused_tensor_scale(tensor_scale, format)

    codes, held = _as_bytes(data, format)
    length = held if length is None else checks.integer(length, "length")
    if not 0 <= length <= held <= spec.capacity(length):
        raise ValueError(f"length={length} must end in the last block of data, which holds {held} {format} elements")

    block_scales, rows_shape = _as_scales(scales, format), codes.shape[:-1]
    if block_scales.shape != (needed := spec.scales_shape((*rows_shape, length))):
        raise ValueError(f"scales has shape {block_scales.shape}, but {format} {(*rows_shape, length)} needs {needed}")

    per_row = None
    if spec.has_tensor_scale:
        per_row = tensor_scale_per_row(1.0 if tensor_scale is None else tensor_scale, rows_shape)
    packed = _with_zero_points(Packed(codes, block_scales, per_row), zero_points, format)
    if codes.shape[-1] * 8 != length * bits or length != spec.capacity(length):
        packed = _fill_last_block(packed, spec, length)
    if order is not None:
        packed, order = _checked_order(packed, order, format, length)
    return storage.with_order(storage.wrap(packed, format, length=length, axis=-1, dtype=dtype), order)


def _as_bytes(data: Any, format: Format) -> tuple[jax.Array, int]:
    """Returns `data` as packed uint8, and the number of elements that one of its rows holds."""
    spec = SPECS[format]
    element, dtype = spec.element, getattr(data, "dtype", type(data).__name__)
    if dtype not in (np.uint8, element.dtype):
        raise TypeError(f"data for {format} must be uint8 or {element.dtype}, not {dtype}")
    if data.ndim < (needed := 1 if spec.block_rows == 1 else 2):
        raise ValueError(f"data for {format} needs at least {needed} axes, but its shape is {data.shape}")
    if dtype == np.uint8:
        return jnp.asarray(data), data.shape[-1] * 8 // element.bits

    if isinstance(data, np.ndarray):
        codes = jnp.asarray(data.view(np.uint8) & (1 << element.bits) - 1)
    elif element.bits == 6:
        raise TypeError(f"data for {format} must be uint8 or a NumPy array: XLA cannot read a JAX array of {dtype}")
    else:
        codes = lax.bitcast_convert_type(data, jnp.uint4 if element.bits == 4 else jnp.uint8).astype(jnp.uint8)
    return pack_codes(pad_to(codes, spec.capacity(data.shape[-1])), element.bits), data.shape[-1]


def _as_scales(scales: Any, format: Format) -> jax.Array:
    """Returns `scales` as the packed form stores them: uint8 for E8M0 and E4M3 scales, and otherwise floats."""
    scales, scale = checks.array(scales, "scales"), SPECS[format].scale
    if SPECS[format].is_integer:
        if scales.dtype not in (jnp.float16, jnp.bfloat16):
            raise TypeError(f"scales for {format} must be float16 or bfloat16, not {scales.dtype}")
        return scales
    if scale is not Scale.FLOAT32:
        if scales.dtype not in (np.uint8, scale.value):
            raise TypeError(f"scales for {format} must be uint8 or {scale.value}, not {scales.dtype}")
        return lax.bitcast_convert_type(scales, jnp.uint8)
    if scales.dtype not in (*checks.FLOAT_DTYPES, Scale.E8M0.value):
        raise TypeError(f"scales for {format} must be float32, bfloat16, float16 or E8M0, not {scales.dtype}")
    return scales.astype(jnp.float32)


def _with_zero_points(packed: Packed, zero_points: Any, format: Format) -> Packed:
    """Returns `packed` with the caller's zero points, which it checks."""
    if SPECS[format].has_zero_points != (zero_points is not None):
        raise ValueError(f"{format} {'needs' if zero_points is None else 'has no'} zero_points")
    if zero_points is None:
        return packed
    given = checks.array(zero_points, "zero_points")
    if not jnp.issubdtype(given.dtype, jnp.integer):
        raise TypeError(f"zero_points must be integers, not {given.dtype}")
    if given.shape != packed.scales.shape:
        raise ValueError(f"zero_points has shape {given.shape}, but the scales have shape {packed.scales.shape}")
    is_code = (whole := given.astype(jnp.int32)) & 0xF == whole
    if not isinstance(is_code, jax.core.Tracer) and not is_code.all():
        raise ValueError(f"zero_points for {format} must be from 0 to 15, but one is {whole[~is_code][0]}")
    scales = jnp.where(is_code, packed.scales, jnp.nan)
    return Packed.of(packed.data, scales, zero_points=(whole & 0xF).astype(jnp.uint8))


def _checked_order(packed: Packed, order: Any, format: Format, length: int) -> tuple[Packed, jax.Array]:
    """Returns the leaves and the caller's order as int32, after checking that it is a permutation for each matrix."""
    if not SPECS[format].is_integer:
        raise ValueError(f"order is for the integer formats only, but the format is {format}")
    order = checks.index_array(order, "order")
    if order.shape != (needed := (*packed.data.shape[:-2], length)):
        raise ValueError(f"order has shape {order.shape}, but needs {needed}: a permutation for each matrix")
    places = np.arange(length, dtype=np.int32).reshape(*[1] * (order.ndim - 1), length)
    if isinstance(order, jax.core.Tracer):
        is_permutation = (jnp.sort(order) == places).all(axis=-1)
        is_permutation = jnp.expand_dims(is_permutation, range(order.ndim - 1, packed.scales.ndim))
        return packed._replace(scales=jnp.where(is_permutation, packed.scales, jnp.nan)), order
    if (np.sort(np.asarray(order)) != places).any():
        raise ValueError(f"order must be a permutation: it must hold each of 0 to {length - 1} once for each matrix")
    return packed, order


@functools.partial(jax.jit, static_argnames=("spec", "length"))
def _fill_last_block(packed: Packed, spec: Spec, length: int) -> Packed:
    """Pads the codes to whole blocks, with zeros past `length`, where a stale NaN code would reach a matmul."""
    bits, capacity = spec.element.bits, spec.capacity(length)
    codes = unpack_codes(pad_to(packed.data, capacity * bits // 8), bits)
    zero = np.uint8(0) if packed.zero_points is None else packed.zero_points[..., -1:]
    is_padding = lax.broadcasted_iota(jnp.int32, codes.shape, codes.ndim - 1) >= length
    return packed._replace(data=pack_codes(jnp.where(is_padding, zero, codes), bits))
