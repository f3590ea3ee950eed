"""`pad` adds zeros to a quantized array without requantizing it."""

from collections.abc import Sequence

from jax_blockscale import checks
from jax_blockscale.array import orders, regroup, storage
from jax_blockscale.array.arrangement import Arrangement
from jax_blockscale.array.packed import Packed, pad_to
from jax_blockscale.array.quantized import QuantizedArray, check_quantized
from jax_blockscale.formats import SPECS


def pad(q: QuantizedArray, shape: Sequence[int]) -> QuantizedArray:
    """Grows `q` to `shape`, exactly, with zeros at the end of each axis. A prepared array stays prepared.

    >>> import jax.numpy as jnp, jax_blockscale as jbs
    >>> q = jbs.quantize(jnp.ones((1, 2)), "mxfp4")
    >>> jbs.dequantize(pad(q, (2, 3)))
    Array([[1., 1., 0.],
           [0., 0., 0.]], dtype=float32)
    """
    q = check_quantized(q)
    if not isinstance(shape, Sequence):
        raise TypeError(f"shape must be a sequence of integers, not {shape!r}")
    shape = tuple(checks.integer(size, "each size in shape") for size in shape)
    if len(shape) != q.ndim or any(new < old for new, old in zip(shape, q.shape, strict=True)):
        raise ValueError(f"shape={shape} must be at least q.shape={q.shape} on each of its axes")
    if storage.has_view(q):
        return _pad_view(q, shape)

    spec, length = SPECS[q.format], shape[q.axis]
    rows_shape = shape[:-1] if q.axis == -1 else (*shape[:-2], shape[-1])
    old, scales_shape = q.to_packed(), spec.scales_shape((*rows_shape, length))
    packed = Packed.of(
        pad_to(old.data, *rows_shape, spec.capacity(length) * spec.element.bits // 8),
        pad_to(old.scales, *scales_shape, value=int(spec.has_float_scales or spec.is_integer)),
        None if old.tensor_scale is None else pad_to(old.tensor_scale, *rows_shape, value=1),
        None if old.zero_points is None else pad_to(old.zero_points, *scales_shape),
    )
    padded = storage.wrap(packed, q.format, length=length, axis=q.axis, dtype=q.dtype)
    order = None if q.order is None else orders.padded(q.order, (*rows_shape, length))
    return storage.in_layout(storage.with_order(padded, order), storage.layout(q))


def _pad_view(q: QuantizedArray, shape: tuple[int, ...]) -> QuantizedArray:
    own = Arrangement.of(q)
    grown = [parts[0] for parts, new, old in zip(own.parts, shape, q.shape, strict=True) if new != old]
    if (padded := own.including(grown).resized(shape)) is None:
        raise ValueError(
            f"q of shape {q.shape} is {regroup.blocks_described(q)}, so padding it to {shape} would put zeros between "
            "the values of a block; pad it before quantizing it"
        )
    opened = padded.with_outermost(grown)
    matrices = pad(opened.matrices(storage.in_layout(q, None)), opened.stored_shape)
    return storage.in_layout(padded.apply(opened.viewed(matrices)), storage.layout(q))
