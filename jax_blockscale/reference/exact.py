"""This module does float32 arithmetic on integers, which gives the same bits on every platform.

XLA's float arithmetic does not: CPUs flush subnormals, GPUs divide approximately, and a division by a constant becomes
a multiplication by its reciprocal.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

MAGNITUDE = 0x7FFFFFFF
INFINITY = 0x7F800000
SMALLEST_NORMAL = 0x00800000
_QUOTIENT_BITS = 18


def to_bits(x: jax.Array) -> jax.Array:
    """Returns the float32 bits of `x`, as int32. Magnitudes order as their bits do, with NaN above infinity."""
    if x.dtype == jnp.bfloat16:  # a cast would let XLA skip the rounding that made `x`
        return lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.int32) << 16
    return lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32)


def transpose(x: jax.Array) -> jax.Array:
    """Returns `x.mT`, moved as integers. CPUs move bfloat16 by way of float32, and flush subnormals as they do."""
    return lax.bitcast_convert_type(lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}").mT, x.dtype)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


class Magnitude(NamedTuple):
    """A `Magnitude` is the number `mantissa * 2^(exponent - 23)`. Bit 23 of the mantissa is set unless it is zero."""

    mantissa: jax.Array
    exponent: jax.Array

    @classmethod
    def of(cls, bits: jax.Array) -> Magnitude:
        """Returns the magnitude of the float32 that has these `bits`. A subnormal is normalized."""
        field = (bits & MAGNITUDE) >> 23
        mantissa = (bits & 0x7FFFFF) | jnp.where(field > 0, SMALLEST_NORMAL, 0).astype(jnp.int32)
        shift = lax.clz(mantissa) - 8
        return cls(mantissa << shift, jnp.maximum(field, 1) - 127 - shift)

    def times_two_to(self, power: jax.Array | int) -> Magnitude:
        return Magnitude(self.mantissa, self.exponent + power)

    def bits(self) -> jax.Array:
        """Returns the float32 bits. A result that overflows is infinity, and a subnormal one is truncated."""
        field = jnp.minimum(self.exponent + 127, 255)
        normal = jnp.minimum(((field - 1) << 23) + (self.mantissa & 0x7FFFFF), INFINITY - SMALLEST_NORMAL)
        subnormal = self.mantissa >> jnp.clip(1 - field, 0, 31)
        return jnp.where((field > 0) & (self.mantissa > 0), normal + SMALLEST_NORMAL, subnormal)


def times_two_to(values: jax.Array, power: jax.Array) -> jax.Array:
    """Returns `values * 2^power`, without flushing subnormals. Values that are not finite stay as they are."""
    bits = to_bits(values)
    scaled = Magnitude.of(bits).times_two_to(power).bits() | (bits & ~MAGNITUDE)
    return jnp.where(jnp.isfinite(values), from_bits(scaled), values)


def quotient(x: Magnitude, divisor: Magnitude, factor: jax.Array | float = 1.0) -> jax.Array:
    """Returns `x / (divisor * factor)`, for a positive `factor` of at most four significant bits.

    The result is rounded to odd at 16 bits, so rounding it again to a few bits has the effect of rounding once. It is
    at most 2^16.
    """
    small = Magnitude.of(to_bits(jnp.asarray(factor, jnp.float32)))
    denominator = divisor.mantissa * (small.mantissa >> 20)
    shift = _QUOTIENT_BITS + 4
    estimate = (x.mantissa.astype(jnp.float32) * 2.0**shift / denominator.astype(jnp.float32)).astype(jnp.int32)
    # Both products wrap, but the estimate is within one, so their difference fits.
    remainder = (x.mantissa << shift) - estimate * denominator
    floor = estimate - (remainder < 0) + (remainder >= denominator)
    inexact = (remainder != 0) & (jnp.abs(remainder) != denominator)
    power = x.exponent - divisor.exponent - small.exponent + 3 - shift
    bits = jnp.minimum(Magnitude.of(to_bits(floor | inexact)).times_two_to(power).bits(), (127 + 16) << 23)
    return from_bits(bits & ~0xFF | (bits & 0xFF != 0))


def sum_of_squares(errors: jax.Array, weight: jax.Array) -> jax.Array:
    """Returns the sum of `(errors * weight)^2` over a last axis, which it keeps, whose size is a power of two."""
    errors = jnp.where(jnp.abs(errors) < 2.0**-20, 0, errors) * weight  # so that no square is subnormal
    # Clearing the last bit prevents an FMA, and adding halves fixes the order of the sum.
    squares = from_bits(to_bits(errors * errors) & ~1)
    while squares.shape[-1] > 1:
        squares = jnp.add(*jnp.split(squares, 2, axis=-1))
    return squares


def divide_by_constant(x: Magnitude, constant: float) -> jax.Array:
    """Returns the bits of the correctly rounded `x / constant`. The constant's odd factor must be below 32."""
    twos = int(math.log2(int(constant) & -int(constant)))
    whole, remainder = jnp.divmod(x.mantissa << 7, int(constant) >> twos)
    return Magnitude.of(to_bits(whole | (remainder != 0))).times_two_to(x.exponent - 30 - twos).bits()
