"""Defines `RMSNorm`."""

import jax
import jax.numpy as jnp
from flax import nnx

from jax_blockscale.models.weights import Weights


class RMSNorm(nnx.Module):
    """An `RMSNorm` divides float32 values by their root mean square, and multiplies them by `offset` plus a gain."""

    def __init__(self, weights: Weights, name: str, width: int, epsilon: float, offset: float = 0.0) -> None:
        self.gain, self.epsilon, self.offset = weights.param(f"{name}.weight", width), epsilon, offset

    def __call__(self, x: jax.Array) -> jax.Array:
        gain = jax.lax.broadcast_to_rank(self.gain[...].astype(jnp.float32) + self.offset, x.ndim)
        return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.epsilon) * gain
