"""Draws the benchmarks' random operands. The two functions give different values for one seed."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def normal(seed: int, shape: Sequence[int], dtype: DTypeLike = jnp.bfloat16) -> jax.Array:
    """Returns standard normal values that are drawn in float32, and then rounded to `dtype`."""
    return jax.random.normal(jax.random.key(seed), shape).astype(dtype)


def coarse_normal(seed: int, shape: Sequence[int], impl: str | None = None) -> jax.Array:
    """Returns standard normal values that are drawn directly in bfloat16, and so take only 128 distinct values."""
    return jax.random.normal(jax.random.key(seed, impl=impl), shape, jnp.bfloat16)
