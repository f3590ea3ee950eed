"""This module defines how a prepared tile of an integer format holds its scales and zero points.

They follow the codes. The scales are [row pair 32][block][row 2], with their own 16 bits. Any zero points come last, as
a byte for each [row pair 32][block], whose low nibble is the even row's. A block that spans two tiles is in both, so
that each tile can be decoded alone.

In the bfloat16 layout, each row's bfloat16 scales are *lifted*: multiplied by the power of two that puts their largest
in bfloat16's highest binade. One FMA then decodes a symmetric code, and float16 holds any row. The row scale is the
binade that the largest came from. A row that is not finite has no row scale to record that, and is not lifted.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.array.bit_layouts import TILE_K, TILE_N, Layout
from jax_blockscale.array.exponents import exponent_of
from jax_blockscale.array.packed import merge_last, split_last
from jax_blockscale.formats import Scale, Spec


def zero_point_bytes(spec: Spec) -> int:
    """Returns the number of bytes that a tile's zero points take."""
    return spec.has_zero_points * spec.blocks(TILE_K) * TILE_N // 2


def is_lifted(spec: Spec, layout: Layout) -> bool:
    return spec.scale is Scale.BFLOAT16 and layout is Layout.BF16


def highest_binade(scales: jax.Array) -> jax.Array:
    """Returns the exponent of each row's largest bfloat16 scale, from -126 to 127."""
    magnitudes = lax.bitcast_convert_type(scales, jnp.uint16).astype(jnp.int32) & 0x7FFF
    return jnp.clip((magnitudes.max(axis=-1, initial=0) >> 7) - 127, -126, 127)


def lifted(scales: jax.Array, row_scales: jax.Array, storing: bool) -> jax.Array:
    """Lifts bfloat16 scales, or undoes that if not `storing`. Both are exact, also for subnormal scales."""
    lift = jnp.where(jnp.isnan(row_scales), 0, 127 - exponent_of(row_scales))[..., None]
    bits = lax.bitcast_convert_type(scales, jnp.uint16).astype(jnp.int32)
    sign, field, fraction = bits & 0x8000, bits >> 7 & 0xFF, bits & 0x7F
    # This is integer arithmetic, since a CPU would flush subnormals. Bit 7 of the significand is its leading one.
    shift = jnp.where(field > 0, 0, lax.clz(fraction) - 24)
    significand, field = fraction << shift | 0x80, jnp.maximum(field, 1) - shift + (lift if storing else -lift)
    moved = jnp.where(field > 0, (field - 1 << 7) + significand, significand >> 1 - field)
    return lax.bitcast_convert_type(jnp.where(bits == sign, bits, sign | moved).astype(jnp.uint16), scales.dtype)


def by_tile(by_block: jax.Array, spec: Spec) -> jax.Array:
    """Repeats each block's entry for each of the tiles that the block spans."""
    return merge_last(jnp.repeat(by_block[..., None], _tiles_per_block(spec), axis=-1))


def by_block(by_tile: jax.Array, spec: Spec) -> jax.Array:
    """Inverts `by_tile`."""
    return split_last(by_tile, _tiles_per_block(spec))[..., 0]


def scales_to_bytes(scales: jax.Array, spec: Spec) -> jax.Array:
    """Returns each row's scale bytes, tile after tile."""
    return merge_last(lax.bitcast_convert_type(by_tile(scales, spec), jnp.uint8))


def scales_from_bytes(scale_bytes: jax.Array, spec: Spec) -> jax.Array:
    return by_block(lax.bitcast_convert_type(split_last(scale_bytes, 2), spec.scale.value), spec)


def zero_points_to_tiles(zero_points: jax.Array, spec: Spec) -> jax.Array:
    """Returns the last bytes of each tile, given each row's zero points by tile and padded to whole tiles."""
    *leading, rows, _ = zero_points.shape
    by_row = split_last(zero_points, spec.blocks(TILE_K))
    even, odd = jnp.unstack(by_row.reshape(*leading, rows // TILE_N, TILE_N // 2, 2, *by_row.shape[-2:]), axis=-3)
    return merge_last((even | odd << 4).swapaxes(-3, -2))


def zero_points_from_tiles(tiles: jax.Array, spec: Spec) -> jax.Array:
    """Inverts `zero_points_to_tiles`. The tiles may hold the bytes of fewer row pairs."""
    pairs = merge_last(split_last(tiles, spec.blocks(TILE_K)).swapaxes(-3, -2))
    return lax.collapse(jnp.stack([pairs & 0xF, pairs >> 4], axis=-2), tiles.ndim - 3, tiles.ndim)


def _tiles_per_block(spec: Spec) -> int:
    return -(-spec.block_length(0) // TILE_K)
