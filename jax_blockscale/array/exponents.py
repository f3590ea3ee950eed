"""These functions choose the row exponents that bring E8M0-scaled values into the range of tensor cores' operands.

For bfloat16 tensor cores, a row's scales are shifted by its *lift*. For FP8 tensor cores, the block scales are *folded*
into E4M3 elements, so that a whole row shares one power of two.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.array.packed import Packed, split_last, unpack_codes
from jax_blockscale.formats import E4M3, E8M0_BIAS, E8M0_NAN, Encoding, Spec

# A block this many powers of two below its row's largest must still be exact in bfloat16.
_EXACT_SPAN = 100
# E4M3 holds every E2M1 value times 2^n for n up to this.
E2M1_TO_E4M3 = 6


def power_of_two(exponent: jax.Array) -> jax.Array:
    """Returns 2^exponent in float32, for int32 exponents from -126 to 127."""
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)


def exponent_of(x: jax.Array) -> jax.Array:
    """Returns the unbiased exponent of float32 values. Zero and subnormals give -127."""
    return (lax.bitcast_convert_type(x, jnp.int32) >> 23 & 0xFF) - 127


def decoding_bias(element: Encoding) -> int:
    """Returns the bias for which a code's bits, placed in a bfloat16, read as its value times 2^-bias.

    A kernel's scale makes up for that by carrying 2^bias.
    """
    return 127 if element.is_integer else 126 + element.min_exponent


def row_lift(scales: jax.Array, element: Encoding) -> jax.Array:
    """Returns what to add to each row's E8M0 bytes before a bfloat16 matmul, whose result is then scaled by 2^-lift.

    The lift is as small as will do, so that an accumulator overflows or underflows only about where the true sum would.
    """
    max_scale = jnp.max(scales, axis=-1, initial=0, where=scales != E8M0_NAN).astype(jnp.int32)
    smallest_element = element.min_exponent - element.mantissa_bits
    return (
        jnp.clip(max_scale, E8M0_BIAS - 126 + _EXACT_SPAN - smallest_element, 254 - decoding_bias(element)) - max_scale
    )


def fold_exponents(packed: Packed, spec: Spec) -> tuple[jax.Array, jax.Array]:
    """Returns the power of two that brings each MX block into E4M3's highest binade, and which blocks are not zero.

    A subnormal code counts as the smallest normal one.
    cc/kernels/common/quantize/fold_rows.cuh does the same for activations.
    """
    element, block, exponents = spec.element, spec.block_length(0), packed.scales.astype(jnp.int32) - E8M0_BIAS
    if element.bits == 4:
        return exponents - E2M1_TO_E4M3, (split_last(packed.data, block // 2) & 0x77).max(axis=-1) > 0
    magnitudes = unpack_codes(packed.data, element.bits) & ((1 << element.bits - 1) - 1)
    largest = split_last(magnitudes, block).max(axis=-1).astype(jnp.int32)
    binade = jnp.maximum(largest >> element.mantissa_bits, 1) - 1 + element.min_exponent
    return exponents + binade - _highest_binade(element), largest > 0


def folded_row_exponent(greatest: jax.Array, element: Encoding) -> jax.Array:
    """Returns the power of two that a whole row shares, given the `greatest` of its blocks' `fold_exponents`."""
    # Only E5M2 can still overflow at 127, with values far beyond float32's. Its row's scale is then infinite.
    return jnp.clip(greatest, -126, 127 + (element.max_exponent > E4M3.max_exponent))


def greatest_fold_depth(element: Encoding) -> int:
    """Returns how many powers of two a block may lie below its row before the row is *deep*, and cannot be folded.

    Folding moves a value by up to 2^-10, which must be at most 2^-7 of its block's largest. E2M1 has to stay normal.
    """
    return E2M1_TO_E4M3 - 1 - E4M3.min_exponent if element.bits == 4 else _highest_binade(element) + 3


def _highest_binade(element: Encoding) -> int:
    """Returns the highest E4M3 binade that holds every mantissa of `element`. E4M3's last binade lacks 0b111."""
    return E4M3.max_exponent - (element.mantissa_bits == E4M3.mantissa_bits)
