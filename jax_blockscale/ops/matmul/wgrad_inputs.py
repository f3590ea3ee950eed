"""Transforms wgrad's operands along their rows before they are quantized, or contracts groups of them unquantized."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blockscale.array.packed import pad_to
from jax_blockscale.problems.groups import SEGMENT_ALIGNMENT, expert_of_rows, is_in_a_group

_SIGNS = 0x5B4F_8C2D  # random signs, drawn once. Changing them changes every run that uses `hadamard`.


def hadamard_transform(x: jax.Array, size: int) -> jax.Array:
    """Multiplies each `size` rows by a random-sign Hadamard matrix H, in float32. `H.T @ H` is `size` times I."""
    *batch, rows, columns = x.shape
    blocks = -(-rows // size)
    signs = [[(-1) ** ((i & j).bit_count() + (_SIGNS >> j & 1)) for j in range(size)] for i in range(size)]
    x = pad_to(x, blocks * size, columns).reshape(*batch, blocks, size, columns)
    matrix = np.array(signs, x.dtype)
    x = jnp.einsum("ij,...jc->...ic", matrix, x, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)
    return x.reshape(*batch, blocks * size, columns)


def align_groups(arrays: Sequence[jax.Array], bounds: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    """Pads each group's rows with zeros to a multiple of `SEGMENT_ALIGNMENT`. Returns the arrays and the new bounds."""
    rows, sizes = len(arrays[0]), jnp.diff(bounds)
    capacity = (rows + len(sizes) * (SEGMENT_ALIGNMENT - 1)) // SEGMENT_ALIGNMENT * SEGMENT_ALIGNMENT
    padded = jnp.cumulative_sum(sizes + -sizes % SEGMENT_ALIGNMENT, dtype=jnp.int32, include_initial=True)
    group = expert_of_rows(padded, capacity)
    within = jnp.arange(capacity, dtype=jnp.int32) - padded[group]
    sources = jnp.where(within < sizes[group], bounds[group] + within, rows)
    return [x.at[sources].get(mode="fill", fill_value=0) for x in arrays], padded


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
