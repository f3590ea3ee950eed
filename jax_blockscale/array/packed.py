"""This module defines the packed form, which checkpoints hold: row-major codes and scales, blocked axis last."""

import collections
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_blockscale.formats import Spec


class Packed(NamedTuple):
    """A `Packed` holds the leaves of a packed array."""

    data: jax.Array  # uint8 [..., rows, bytes]: the codes, padded to whole blocks
    scales: jax.Array  # [..., rows, blocks]: uint8 for E8M0 and E4M3, else their own dtype
    tensor_scale: jax.Array | None  # float32 [..., rows], for nvfp4

    @staticmethod
    def of(data: Any, scales: Any, tensor_scale: Any = None, zero_points: Any = None) -> "Packed":
        return Packed(data, scales, tensor_scale) if zero_points is None else WithZeroPoints(data, scales, zero_points)

    @property
    def zero_points(self) -> jax.Array | None:
        """Returns each block's uint8 zero point, in the shape of the scales, if the format has them."""
        return None


class WithZeroPoints(collections.namedtuple("WithZeroPoints", "data scales zero_points"), Packed):  # type: ignore[misc]
    """A `WithZeroPoints` is a `Packed` whose third leaf is the zero points. Stored trees allow no fourth."""

    __slots__ = ()
    tensor_scale = None


def packed_types(spec: Spec, shape: tuple[int, ...]) -> Packed:
    """Returns `ShapeDtypeStruct`s for the leaves of an array of `shape` that is blocked along its last axis."""
    *rows, length = shape
    scale_dtype = jnp.uint8 if spec.scale.value.itemsize == 1 else spec.scale.value
    return Packed.of(
        jax.ShapeDtypeStruct((*rows, spec.capacity(length) * spec.element.bits // 8), jnp.uint8),
        jax.ShapeDtypeStruct(spec.scales_shape(shape), scale_dtype),
        jax.ShapeDtypeStruct(tuple(rows), jnp.float32) if spec.has_tensor_scale else None,
        jax.ShapeDtypeStruct(spec.scales_shape(shape), jnp.uint8) if spec.has_zero_points else None,
    )


def packed_class(spec: Spec) -> type[Packed]:
    return WithZeroPoints if spec.has_zero_points else Packed


def split_last(x: jax.Array, *trailing: int) -> jax.Array:
    """Reshapes the last axis to `[-1, *trailing]`. Unlike a reshape with -1, this works on empty arrays."""
    count = x.shape[-1]
    for size in trailing:
        count //= size
    return x.reshape(*x.shape[:-1], count, *trailing)


def merge_last(x: jax.Array, axes: int = 2) -> jax.Array:
    """Merges the last `axes` axes of `x` into one."""
    return jax.lax.collapse(x, x.ndim - axes)


def pad_to(x: jax.Array, *trailing_shape: int, value: float = 0) -> jax.Array:
    """Pads the last axes of `x` at their ends, up to `trailing_shape`."""
    shape = (*x.shape[: x.ndim - len(trailing_shape)], *trailing_shape)
    if shape == x.shape:
        return x
    return jnp.pad(x, [(0, new - old) for new, old in zip(shape, x.shape, strict=True)], constant_values=value)


def pack_codes(codes: jax.Array, bits: int) -> jax.Array:
    """Packs codes that take a uint8 each into a little-endian stream of `bits`-bit codes."""
    if bits == 8:
        return codes
    if bits == 4:  # XLA would not vectorize strided reads of the codes, once it had fused their rounding in
        shifts = jax.lax.broadcast_to_rank(jnp.array([0, 4], jnp.uint8), codes.ndim + 1)
        return (split_last(codes, 2) << shifts).sum(axis=-1, dtype=jnp.uint8)
    a, b, c, d = jnp.unstack(split_last(codes, 4), axis=-1)
    return merge_last(jnp.stack([a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2], axis=-1))


def unpack_codes(data: jax.Array, bits: int) -> jax.Array:
    if bits == 8:
        return data
    if bits == 4:
        return merge_last(jnp.stack([data & 0xF, data >> 4], axis=-1))
    a, b, c = jnp.unstack(split_last(data, 3), axis=-1)
    return merge_last(jnp.stack([a, a >> 6 | b << 2, b >> 4 | c << 4, c >> 2], axis=-1) & 0x3F)


def scales_by_row(scales: jax.Array, block_rows: int, rows: int) -> jax.Array:
    """Gives each row its own copy of the scales that `block_rows` rows share."""
    if block_rows == 1:
        return scales
    # `jnp.repeat` does not take an axis that is explicitly sharded.
    copies = jnp.repeat(scales[..., None, :], block_rows, axis=-2)
    return jax.lax.collapse(copies, scales.ndim - 2, scales.ndim)[..., :rows, :]
