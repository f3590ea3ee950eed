"""This module defines how a prepared tile of an integer format holds its scales and zero points.

They follow the codes. The scales are [row pair 32][block][row 2], with their own 16 bits. Any zero points come last, as
a byte for each [row pair 32][block], whose low nibble is the even row's. A block that spans two tiles is in both, so
that each tile can be decoded alone.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.array.bit_layouts import TILE_K, TILE_N
from jax_blockscale.array.packed import merge_last, split_last
from jax_blockscale.formats import Spec


def zero_point_bytes(spec: Spec) -> int:
    """Returns the number of bytes that a tile's zero points take."""
    return spec.has_zero_points * spec.blocks(TILE_K) * TILE_N // 2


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
