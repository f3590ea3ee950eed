"""Matmul as plain JAX. It expands quantized operands in memory, and runs on any platform."""

import jax
import jax.numpy as jnp

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.reference.dequantize import factor


def matmul(x: jax.Array | QuantizedArray, w: jax.Array | QuantizedArray) -> jax.Array:
    """The float32 product of `[..., M, K]` and `[..., K, N]`."""
    x_values, x_scale = factor(x) if isinstance(x, QuantizedArray) else (x, 1.0)
    w_values, w_scale = factor(w) if isinstance(w, QuantizedArray) else (w, 1.0)
    if x_values.dtype == w_values.dtype == jnp.bfloat16:  # products of bfloat16 are exact already
        sums = jnp.matmul(x_values, w_values, preferred_element_type=jnp.float32)
    else:
        sums = jnp.matmul(x_values.astype(jnp.float32), w_values.astype(jnp.float32), precision="highest")
    return sums * w_scale * x_scale
