"""Contracts each group of wgrad's rows, unquantized."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.problems.groups import is_in_a_group


def unquantized_grouped_wgrad(x: jax.Array, cotangent: jax.Array, bounds: jax.Array) -> jax.Array:
    """Returns each group's `x.T @ cotangent`, as `[E, K, N]` in float32. Rows in no group may hold anything."""
    row_mask = is_in_a_group(bounds, len(x))[:, None]
    dtype = jnp.bfloat16 if x.dtype == cotangent.dtype == jnp.bfloat16 else jnp.float32
    x, cotangent = (jnp.roll(jnp.where(row_mask, each, 0), -bounds[0], axis=0).astype(dtype) for each in (x, cotangent))
    dimensions = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])
    precision = lax.Precision.DEFAULT if dtype == jnp.bfloat16 else lax.Precision.HIGHEST
    # XLA may multiply the rows of other groups by zeros, which would spread one's NaN to all.
    left, right = (jnp.where(jnp.isfinite(each), each, 0) for each in (x, cotangent))
    gradient = lax.ragged_dot_general(left, right, jnp.diff(bounds), dimensions, precision, jnp.float32)
    x_is_finite, cotangent_is_finite = (_is_finite_by_group(each, bounds - bounds[0]) for each in (x, cotangent))
    return jnp.where(x_is_finite[:, :, None] & cotangent_is_finite[:, None, :], gradient, jnp.nan)


def _is_finite_by_group(x: jax.Array, bounds: jax.Array) -> jax.Array:
    """Returns `[E, columns]` flags of whether all a group's rows are finite. A matmul counts those that are not."""
    row = jnp.arange(len(x), dtype=jnp.int32)[None]
    is_inside = (bounds[:-1, None] <= row) & (row < bounds[1:, None])
    flags = (each.astype(jnp.bfloat16) for each in (is_inside, ~jnp.isfinite(x)))
    return jnp.matmul(*flags, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32) == 0
