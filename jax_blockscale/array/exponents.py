"""Powers of two, and the row exponent that keeps E8M0-scaled values in bfloat16's normal range."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.formats import E8M0_BIAS, E8M0_NAN, Encoding

# A kernel's scale is a bfloat16 that also carries 2^126, so it has room for no larger byte.
_LARGEST_BYTE = 128
# A block this many powers of two below its row's largest must still be exact.
_EXACT_SPAN = 100


def power_of_two(exponent: jax.Array) -> jax.Array:
    """For int32 exponents from -126 to 127."""
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)


def exponent_of(x: jax.Array) -> jax.Array:
    """For non-negative float32; zero and subnormals give -127."""
    return (lax.bitcast_convert_type(x, jnp.int32) >> 23) - 127


def row_lift(scales: jax.Array, element: Encoding) -> jax.Array:
    """What to add to each row's E8M0 bytes before multiplying; the row's sum is then scaled by 2^-lift.

    It is as small as will do, so that a sum overflows or underflows only about where the true one would.
    """
    top = jnp.max(scales, axis=-1, initial=0, where=scales != E8M0_NAN).astype(jnp.int32)
    smallest_element = element.min_exponent - element.mantissa_bits
    return jnp.clip(top, E8M0_BIAS - 126 + _EXACT_SPAN - smallest_element, _LARGEST_BYTE) - top
