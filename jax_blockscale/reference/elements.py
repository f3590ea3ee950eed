"""These functions round float32 values to element codes, and decode the codes.

JAX's own casts to narrow floats cannot serve: they do not saturate, and XLA's simplifier may remove them.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blockscale.array.exponents import exponent_of, power_of_two
from jax_blockscale.formats import Encoding

_COLUMN_STEP = np.uint32(0x9E3779B9)


def round_magnitude(magnitude: jax.Array, encoding: Encoding, noise: jax.Array | None = None) -> jax.Array:
    """Returns the int32 code of a non-negative float32, rounded to nearest even, or stochastically by `noise`."""
    magnitude = jnp.minimum(magnitude, encoding.largest)
    exponent = jnp.maximum(exponent_of(magnitude), encoding.min_exponent)
    steps = magnitude * power_of_two(encoding.mantissa_bits - exponent)
    # A mantissa that rounds up to the next power of two carries into the exponent.
    return ((exponent - encoding.min_exponent) << encoding.mantissa_bits) + round_to_whole(steps, noise).astype(
        jnp.int32
    )


def round_to_whole(magnitude: jax.Array, noise: jax.Array | None) -> jax.Array:
    """Rounds a non-negative float32 to the nearest even whole number, or stochastically by `noise`."""
    return jnp.round(magnitude) if noise is None else jnp.floor(magnitude) + (magnitude - jnp.floor(magnitude) > noise)


def noise(seeds: jax.Array, length: int) -> jax.Array:
    """Returns noise that is uniform in (0, 1), for `length` columns of rows that each have two uint32 `seeds`.

    The noise is a hash, with MurmurHash3's multipliers, that a kernel computes in a few instructions.
    """
    columns = lax.broadcasted_iota(jnp.uint32, (*seeds.shape[:-1], length), seeds.ndim - 1)
    hashed = columns * _COLUMN_STEP + seeds[..., :1]
    hashed = (hashed ^ hashed >> 16) * np.uint32(0x85EBCA6B)
    hashed = (hashed ^ hashed >> 13 ^ seeds[..., 1:]) * np.uint32(0xC2B2AE35)
    return (hashed >> 8 | 1).astype(jnp.float32) * 2.0**-24


def seeds_from_column(seeds: jax.Array, column: jax.Array | int) -> jax.Array:
    """Returns the seeds whose noise is that of `seeds` from `column` on."""
    return seeds.at[..., 0].add(jnp.asarray(column, jnp.uint32) * _COLUMN_STEP)


def with_sign(code: jax.Array, negative: jax.Array, encoding: Encoding) -> jax.Array:
    """Returns the uint8 code for a magnitude's `code`, negated where `negative` is true."""
    flipped = -code & 0xFF if encoding.is_integer else code | 1 << (encoding.bits - 1)
    return jnp.where(negative, flipped, code).astype(jnp.uint8)


def decode(codes: jax.Array, encoding: Encoding) -> jax.Array:
    """Returns the float32 values of `codes`. It uses arithmetic, since a table look-up is slow on accelerators."""
    if encoding.is_integer:
        sign_bit = int(-encoding.values.min()) << encoding.mantissa_bits  # zero where there is no sign
        return ((codes.astype(jnp.int32) ^ sign_bit) - sign_bit).astype(jnp.float32) * 2.0**-encoding.mantissa_bits
    sign_bit, codes = 1 << (encoding.bits - 1), codes.astype(jnp.int32)
    magnitude = codes & (sign_bit - 1)
    binade = jnp.maximum((magnitude >> encoding.mantissa_bits) - 1, 0)
    steps = (magnitude - (binade << encoding.mantissa_bits)).astype(jnp.float32)
    values = steps * power_of_two(binade + encoding.min_exponent - encoding.mantissa_bits)
    for code in np.flatnonzero(~np.isfinite(encoding.values[:sign_bit])):
        values = jnp.where(magnitude == int(code), encoding.values[code], values)
    return jnp.where(codes >= sign_bit, -values, values)
