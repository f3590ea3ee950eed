"""This module defines how conditioning scales and rotates keys and queries."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@dataclasses.dataclass(frozen=True)
class Rotation:
    """A `Rotation` scales each channel by a gain, and then multiplies the channels by orthogonal Hadamard matrices.

    Their size is the largest power of two that divides the number of channels.
    """

    divides: bool  # keys are divided by the gains, and queries multiplied

    def __call__(self, x: jax.Array, gain: jax.Array) -> jax.Array:
        """Takes `[..., T, heads, head_dim]` rows and `[..., kv_heads, head_dim]` gains."""
        wide, gain, size = x.astype(jnp.float32), for_each_head(gain, x), x.shape[-1] & -x.shape[-1]
        signs = 1 - 2 * (np.bitwise_count(np.arange(size)[:, None] & np.arange(size)) % 2).astype(np.float32)
        groups = (wide / gain if self.divides else wide * gain).reshape(*x.shape[:-1], x.shape[-1] // size, size)
        return jnp.matmul(groups, signs * np.float32(size**-0.5), precision="highest").reshape(x.shape).astype(x.dtype)


def for_each_head(statistic: jax.Array, x: jax.Array) -> jax.Array:
    """Returns `[..., kv_heads, head_dim]` values for each head of `x`, and for all its tokens."""
    # `jnp.repeat` does not take an axis that is explicitly sharded.
    copies = jnp.repeat(statistic[..., None, :, None, :], x.shape[-2] // statistic.shape[-2], axis=-2)
    return lax.collapse(copies, copies.ndim - 3, copies.ndim - 1)
