"""Keeps the experts of a ragged weight gradient apart while their tokens are quantized as one array.

A kernel gives each channel one multiplier for all of K, which here is all the experts' tokens. That multiplier carries
the channel's tensor scale, its largest power of two, or its NaN. So each expert's own is taken out beforehand, and the
epilogue puts it back.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.array.exponents import power_of_two
from jax_blockscale.array.packed import merge_last, split_last
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.formats import E8M0_BIAS, E8M0_NAN, SPECS, Format
from jax_blockscale.problems import groups as grouping
from jax_blockscale.problems.groups import SEGMENT_GRAIN


def quantize_by_group(
    quantize: Callable[[jax.Array], QuantizedArray], format: Format, x: jax.Array, bounds: jax.Array
) -> tuple[QuantizedArray, jax.Array | None]:
    """Returns `[tokens, channels]` values blocked along the tokens, and the `[groups, channels]` scales that they lack.

    The `bounds` of the groups are multiples of `SEGMENT_GRAIN`. Float32 block scales need nothing taken out.
    """
    spec = SPECS[format]
    if spec.has_float_scales and spec.block is not None:
        return quantize(x), None
    groups = grouping.expert_of_rows(bounds // SEGMENT_GRAIN, len(x) // SEGMENT_GRAIN)

    def group_tops(grains: jax.Array) -> jax.Array:
        return jnp.zeros((len(bounds) - 1, x.shape[1]), grains.dtype).at[groups].max(grains)

    if spec.is_mx:  # its scale bytes will do, which spares a pass over x
        q = quantize(x)
        packed = q.to_packed()
        grains = split_last(packed.scales, SEGMENT_GRAIN // spec.block_length(0)).astype(jnp.int32)
        tops = jnp.maximum(group_tops(grains.max(axis=-1).T), 1)
        scales = merge_last(jnp.maximum(grains - tops[groups].T[..., None] + E8M0_BIAS, 0)).astype(jnp.uint8)
        taken = jnp.where(tops == E8M0_NAN, jnp.nan, power_of_two(tops - E8M0_BIAS))
        return q._replace(packed._replace(scales=scales)), taken

    grains = x.astype(jnp.float32).reshape(-1, SEGMENT_GRAIN, x.shape[1])
    # As integers, NaN is the largest magnitude.
    tops = lax.bitcast_convert_type(
        group_tops(lax.bitcast_convert_type(abs(grains), jnp.int32).max(axis=1)), jnp.float32
    )
    is_finite, tops = jnp.isfinite(tops), jnp.clip(tops, 2.0**-126, 2.0**126)
    normalized = jnp.where(is_finite[groups, None], grains / tops[groups, None], 0)
    return quantize(normalized.reshape(x.shape)), jnp.where(is_finite, tops, jnp.nan)
