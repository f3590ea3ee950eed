"""Powers of two, and the row exponents that bring E8M0-scaled values into the range of tensor cores' operands."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.array.packed import Packed, split_last, unpack_codes
from jax_blockscale.formats import E4M3, E8M0_BIAS, E8M0_NAN, Encoding, Spec

# A block this many powers of two below its row's largest must still be exact in bfloat16.
_EXACT_SPAN = 100
# The most powers of two by which E4M3 can hold every E2M1 value.
E2M1_TO_E4M3 = 6


def power_of_two(exponent: jax.Array) -> jax.Array:
    """For int32 exponents from -126 to 127."""
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)


def exponent_of(x: jax.Array) -> jax.Array:
    """For float32; zero and subnormals give -127."""
    return (lax.bitcast_convert_type(x, jnp.int32) >> 23 & 0xFF) - 127


def decoding_bias(element: Encoding) -> int:
    """A code's bits, put in a bfloat16, read as its value times 2^-bias. So a kernel's scale carries 2^bias."""
    return 127 if element.is_integer else 126 + element.min_exponent


def row_lift(scales: jax.Array, element: Encoding) -> jax.Array:
    """What to add to each row's E8M0 bytes before multiplying in bfloat16; the row's sum is then scaled by 2^-lift.

    It is as small as will do, so that a sum overflows or underflows only about where the true one would.
    """
    top = jnp.max(scales, axis=-1, initial=0, where=scales != E8M0_NAN).astype(jnp.int32)
    smallest_element = element.min_exponent - element.mantissa_bits
    return jnp.clip(top, E8M0_BIAS - 126 + _EXACT_SPAN - smallest_element, 254 - decoding_bias(element)) - top


def e4m3_exponent(packed: Packed, spec: Spec) -> jax.Array:
    """The power of two that each MX row is divided by, so that its largest values lie near the top of E4M3.

    A subnormal code counts as the smallest normal one. The largest value then still comes to 2^4 or more, and rounding
    to E4M3 moves none by more than 2^-14 of it. cc/kernels/common/fold.cuh does the same for activations.
    """
    element, block = spec.element, spec.block_length(0)
    if element.bits == 4:
        is_used = _uses_e2m1(packed, spec)
        above_scale: jax.Array | int = -E2M1_TO_E4M3
    else:
        magnitudes = unpack_codes(packed.data, element.bits) & ((1 << element.bits - 1) - 1)
        largest = split_last(magnitudes, block).max(axis=-1).astype(jnp.int32)
        # E4M3's top binade lacks the last mantissa of three bits.
        target = E4M3.max_exponent - (element.mantissa_bits == E4M3.mantissa_bits)
        binade = jnp.maximum(largest >> element.mantissa_bits, 1) - 1 + element.min_exponent
        is_used, above_scale = largest > 0, binade - target
    top = jnp.max(packed.scales.astype(jnp.int32) - E8M0_BIAS + above_scale, axis=-1, initial=-126, where=is_used)
    # Only E5M2 can still overflow at 127, with values far beyond float32's. Its row's scale is then infinite.
    return jnp.minimum(top, 127 + (element.max_exponent > E4M3.max_exponent))


def has_subnormal_e2m1(packed: Packed, spec: Spec, row_exponent: jax.Array) -> jax.Array:
    """Whether any of a row's blocks lies so far below it that E4M3 holds a half only as a subnormal."""
    exponent_of_half = packed.scales.astype(jnp.int32) - E8M0_BIAS - 1 - row_exponent[..., None]
    return (_uses_e2m1(packed, spec) & (exponent_of_half < E4M3.min_exponent)).any(axis=-1)


def _uses_e2m1(packed: Packed, spec: Spec) -> jax.Array:
    """Whether each block has any code but zero."""
    return (split_last(packed.data, spec.block_length(0) // 2) & 0x77).max(axis=-1) > 0
