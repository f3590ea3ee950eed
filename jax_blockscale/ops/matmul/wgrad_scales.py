"""Keeps the experts of a K-grouped wgrad apart while their rows are quantized as one array.

A kernel gives each column of an operand one multiplier for all of K, which here spans all the experts' rows. That
multiplier carries the column's tensor scale, its largest power of two, or its NaN. So each expert's own is taken out
beforehand, and the epilogue puts it back.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.array import storage
from jax_blockscale.array.exponents import power_of_two
from jax_blockscale.array.packed import merge_last, split_last
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.formats import E8M0_BIAS, E8M0_NAN, SPECS, Format
from jax_blockscale.problems.groups import SEGMENT_ALIGNMENT, expert_of_rows


def quantize_by_group(
    quantize: Callable[[jax.Array], QuantizedArray], format: Format, x: jax.Array, bounds: jax.Array
) -> tuple[QuantizedArray, jax.Array | None]:
    """Returns `[rows, columns]` values blocked along the rows, and the `[groups, columns]` scales that they lack.

    The `bounds` of the groups are multiples of `SEGMENT_ALIGNMENT`. Float32 block scales need nothing taken out.
    """
    spec = SPECS[format]
    if spec.has_float_scales and spec.block is not None:
        return quantize(x), None
    groups = expert_of_rows(bounds // SEGMENT_ALIGNMENT, len(x) // SEGMENT_ALIGNMENT)

    def group_amax(chunks: jax.Array) -> jax.Array:
        return jnp.zeros((len(bounds) - 1, x.shape[1]), chunks.dtype).at[groups].max(chunks)

    if spec.is_mx:  # the scale bytes give the largest power of two, which spares a pass over x
        q = quantize(x)
        packed = q.to_packed()
        chunks = split_last(packed.scales, SEGMENT_ALIGNMENT // spec.block_length(0)).astype(jnp.int32)
        amax = jnp.maximum(group_amax(chunks.max(axis=-1).T), 1)
        scales = merge_last(jnp.maximum(chunks - amax[groups].T[..., None] + E8M0_BIAS, 0)).astype(jnp.uint8)
        taken = jnp.where(amax == E8M0_NAN, jnp.nan, power_of_two(amax - E8M0_BIAS))
        return storage.with_leaves(q, packed._replace(scales=scales)), taken

    chunks = x.astype(jnp.float32).reshape(-1, SEGMENT_ALIGNMENT, x.shape[1])
    # As integers, NaN is the largest magnitude.
    amax = lax.bitcast_convert_type(
        group_amax(lax.bitcast_convert_type(abs(chunks), jnp.int32).max(axis=1)), jnp.float32
    )
    is_finite, amax = jnp.isfinite(amax), jnp.clip(amax, 2.0**-126, 2.0**126)
    normalized = jnp.where(is_finite[groups, None], chunks / amax[groups, None], 0)
    return quantize(normalized.reshape(x.shape)), jnp.where(is_finite, amax, jnp.nan)
