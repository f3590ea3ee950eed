"""This module defines the prepared form: 64 x 64 tiles, in the order in which a warpgroup feeds its tensor cores.

Tiles are small, so that a shard or an expert needs little padding. A row of tiles is contiguous, so that a kernel
fetches any number of them in one copy. Each tile holds its codes, as bit_layouts.py orders them, and then its scale
bytes, as [row pair 32][block pair][row 2][block 2]. integer_tiles.py has what the integer formats put there.

Each row also has a float32 *row scale* for what the tensor cores' operands cannot hold. It is NaN if any of the row's
codes or scale bytes is not finite, so decoders need not handle those. For FP8 tensor cores it is negated if the row's
blocks lie too far apart to share it, as cc/kernels/common/format/fold_scales.cuh explains.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blockscale.array import bit_layouts, exponents, integer_tiles
from jax_blockscale.array.bit_layouts import TILE_K, TILE_N, VECTOR_WORDS, Layout, Move, Shuffle
from jax_blockscale.array.exponents import exponent_of, power_of_two
from jax_blockscale.array.packed import Packed, merge_last, split_last
from jax_blockscale.array.padding import resize_shards
from jax_blockscale.formats import E4M3_NAN, E8M0_BIAS, E8M0_NAN, Spec

# Raise the version with any change to a layout. It is in the leaves' names, so stale checkpoints are refused.
VERSION = 3
_ROW_PAIRS = TILE_N // 2
_VECTOR_BYTES = 4 * VECTOR_WORDS
_UNUSED = -512  # an exponent below that of any block that is not zero


class Prepared(NamedTuple):
    """A `Prepared` holds the leaves of a prepared array.

    Its float32 scales are held as uint32 bits, so that casting a tree's floats or decaying its weights passes them by.
    """

    tiles: jax.Array  # uint8 [..., row tiles, k tiles, bytes]
    row_scales: jax.Array  # [..., row tiles * 64]
    float_scales: jax.Array | None  # the packed form's float32 scales or tensor scale

    @classmethod
    def of_floats(cls, tiles: jax.Array, row_scales: jax.Array, float_scales: jax.Array | None) -> "Prepared":
        return cls(tiles, *jax.tree.map(lambda x: lax.bitcast_convert_type(x, jnp.uint32), (row_scales, float_scales)))

    def floats(self) -> tuple[jax.Array, jax.Array | None]:
        """Returns the row scales and the float scales in float32. A GPU kernel takes the bits as they are."""
        return jax.tree.map(lambda x: lax.bitcast_convert_type(x, jnp.float32), (self.row_scales, self.float_scales))


# These are the signatures of `repack_to_prepared` and `repack_to_packed`, which a back end may replace by its kernels.
RepackToPrepared = Callable[[jax.Array, jax.Array, Shuffle], jax.Array]
RepackToPacked = Callable[[jax.Array, Shuffle], tuple[jax.Array, jax.Array]]


def scales_per_tile(spec: Spec) -> int:
    """Returns the number of scale bytes in each row of a tile."""
    return 0 if spec.has_float_scales else spec.blocks(TILE_K) * spec.scale.value.itemsize


def tile_bytes(spec: Spec) -> int:
    return TILE_N * (TILE_K * spec.element.bits // 8 + scales_per_tile(spec)) + integer_tiles.zero_point_bytes(spec)


def tiles_shape(data: jax.Array, scale_bytes: jax.Array, shuffle: Shuffle) -> tuple[int, ...]:
    """Returns the shape of the tiles that `repack_to_prepared` makes from these codes and scale bytes."""
    *leading, rows, row_bytes = data.shape
    k_tiles = row_bytes // (2 * shuffle.words)
    return (*leading, rows // TILE_N, k_tiles, TILE_N * (row_bytes + scale_bytes.shape[-1]) // k_tiles)


def rows_shapes(tiles: jax.Array, shuffle: Shuffle) -> list[tuple[int, ...]]:
    """Returns the shapes of the codes and of the scale bytes that `repack_to_packed` makes from `tiles`."""
    *leading, row_tiles, k_tiles, size = tiles.shape
    widths = (2 * shuffle.words, size // TILE_N - 2 * shuffle.words)
    return [(*leading, row_tiles * TILE_N, k_tiles * width) for width in widths]


def repack_to_prepared(data: jax.Array, scale_bytes: jax.Array, shuffle: Shuffle) -> jax.Array:
    """Repacks row-major codes and scale bytes, which are padded to whole tiles, into tiles."""
    *leading, row_tiles, k_tiles, _ = tiles_shape(data, scale_bytes, shuffle)

    def row_pairs(x: jax.Array, width: int) -> jax.Array:
        x = x.reshape(*leading, row_tiles, _ROW_PAIRS, 2, k_tiles, x.shape[-1] // k_tiles // width, width)
        return merge_last(jnp.einsum("...sckpb->...kspcb", x), 3)

    words = _move(lax.bitcast_convert_type(split_last(row_pairs(data, 2 * shuffle.words), 4), jnp.uint32), shuffle)
    vectors = split_last(merge_last(words), shuffle.interleaved, shuffle.words // VECTOR_WORDS, VECTOR_WORDS)
    codes = merge_last(lax.bitcast_convert_type(vectors.swapaxes(-3, -2), jnp.uint8), 5)
    return jnp.concatenate([codes, merge_last(row_pairs(scale_bytes, 2))], axis=-1)


def repack_to_packed(tiles: jax.Array, shuffle: Shuffle) -> tuple[jax.Array, jax.Array]:
    """Repacks tiles into row-major codes and scale bytes, which keep their padding."""
    codes, scale_bytes = jnp.split(tiles, [4 * _ROW_PAIRS * shuffle.words], axis=-1)
    vectors = split_last(codes, shuffle.words // VECTOR_WORDS, shuffle.interleaved, VECTOR_WORDS, 4).swapaxes(-4, -3)
    words = _move(split_last(merge_last(lax.bitcast_convert_type(vectors, jnp.uint32), 4), shuffle.words), shuffle)

    def rows(x: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
        x = x.reshape(*x.shape[:-1], _ROW_PAIRS, x.shape[-1] // TILE_N // width, 2, width)
        return jnp.einsum("...kspcb->...sckpb", x).reshape(shape)

    data_shape, scale_bytes_shape = rows_shapes(tiles, shuffle)
    data = merge_last(lax.bitcast_convert_type(words, jnp.uint8), 3)
    return rows(data, 2 * shuffle.words, data_shape), rows(scale_bytes, 2, scale_bytes_shape)


def _move(words: jax.Array, shuffle: Shuffle) -> jax.Array:
    """Applies the shuffle to each row pair's `words`. It works in rounds, each making one move into every word."""
    by_word = (list(moves) for _, moves in itertools.groupby(shuffle.moves, lambda move: move.to))

    def moved(moves: tuple[Move, ...]) -> jax.Array:
        _, origin, rotation, bits = np.array(moves, np.uint32).T
        source = jnp.stack([words[..., int(index)] for index in origin], axis=-1)
        left, right, mask = (lax.broadcast_to_rank(x, words.ndim) for x in (rotation, -rotation % 32, bits))
        return (source << left | source >> right) & mask

    return functools.reduce(operator.or_, map(moved, itertools.zip_longest(*by_word, fillvalue=Move(0, 0, 0, 0))))


@functools.partial(jax.jit, static_argnames=("spec", "layout", "num_shards", "repack", "length_mesh_axes"))
def prepare_leaves(
    packed: Packed,
    spec: Spec,
    layout: Layout,
    num_shards: tuple[int, int] = (1, 1),
    repack: RepackToPrepared = repack_to_prepared,
    length_mesh_axes: tuple[Hashable, ...] = (),
) -> Prepared:
    """Returns the prepared leaves for packed ones.

    `num_shards` counts the separately padded shards along the rows and along the blocked axis. Where `packed` is itself
    one shard, `length_mesh_axes` are the mesh axes across which its rows continue.
    """
    data, scales, tensor_scale = packed.data, packed.scales, packed.tensor_scale
    bits, row_scales = spec.element.bits, _row_scales(packed, spec, layout, length_mesh_axes)
    if spec.has_float_scales:
        scale_bytes = data[..., :0]
    elif spec.is_integer:
        is_lifted = integer_tiles.is_lifted(spec, layout)
        stored = integer_tiles.lifted(scales, row_scales, storing=True) if is_lifted else scales
        scale_bytes = integer_tiles.scales_to_bytes(stored, spec)
    else:
        scale_bytes = _recode_e8m0(scales, row_scales, spec, layout, storing=True) if spec.is_mx else scales
    if spec.has_tensor_scale:
        data = _flip_signs(data, scales, spec)

    rows, length = data.shape[-2] // num_shards[0], data.shape[-1] * 8 // bits // num_shards[1]
    rows, k_tiles = rows + -rows % TILE_N, -(-length // TILE_K)
    data = _resized(data, num_shards, rows, k_tiles * TILE_K * bits // 8)
    scale_bytes = _resized(scale_bytes, num_shards, rows, k_tiles * scales_per_tile(spec))
    if data.size:
        tiles = repack(data, scale_bytes, bit_layouts.shuffle(spec.element, layout, to_prepared=True))
        if packed.zero_points is not None:
            by_tile = _resized(
                integer_tiles.by_tile(packed.zero_points, spec), num_shards, rows, k_tiles * spec.blocks(TILE_K)
            )
            tiles = jnp.concatenate([tiles, integer_tiles.zero_points_to_tiles(by_tile, spec)], axis=-1)
    else:
        tiles = data.reshape(*data.shape[:-2], data.shape[-2] // TILE_N, num_shards[1] * k_tiles, tile_bytes(spec))
    float_scales = scales if spec.has_float_scales else tensor_scale
    return Prepared.of_floats(tiles, resize_shards(row_scales, -1, num_shards[0], rows), float_scales)


@functools.partial(jax.jit, static_argnames=("spec", "layout", "shape", "num_shards", "repack"))
def unprepare_leaves(
    leaves: Prepared,
    spec: Spec,
    layout: Layout,
    shape: tuple[int, int],
    num_shards: tuple[int, int],
    repack: RepackToPacked,
) -> Packed:
    """Inverts `prepare_leaves`. `shape` is the array's rows and length, without padding."""
    shuffle = bit_layouts.shuffle(spec.element, layout, to_prepared=False)
    tiles, zero_bytes = jnp.split(leaves.tiles, [tile_bytes(spec) - integer_tiles.zero_point_bytes(spec)], axis=-1)
    data, scale_bytes = (repack if tiles.size else repack_to_packed)(tiles, shuffle)
    zero_points = integer_tiles.zero_points_from_tiles(zero_bytes, spec) if spec.has_zero_points else None
    return _as_packed(data, scale_bytes, zero_points, *leaves.floats(), spec, layout, shape, num_shards)


def unprepare_row(
    leaves: Prepared,
    position: Sequence[jax.Array],
    spec: Spec,
    layout: Layout,
    shape: tuple[int, int],
    num_shards: tuple[int, int],
) -> Packed:
    """Returns one row of what `unprepare_leaves` gives, as a matrix, and reads only its row pair's bytes.

    `position` has an int32 index for each leading axis, and then the row's.
    """
    (*leading, row), (row_tiles, k_tiles, _) = position, leaves.tiles.shape[-3:]
    shard, row_in_shard = jnp.divmod(row, shape[0] // num_shards[0])
    padded_row = shard * (row_tiles * TILE_N // num_shards[0]) + row_in_shard
    tile, pair = jnp.divmod(padded_row // 2, _ROW_PAIRS)

    def from_each_tile(start: jax.Array, size: int) -> jax.Array:
        starts, sizes = (*leading, tile, jnp.int32(0), start), (*[1] * len(position), k_tiles, size)
        return lax.dynamic_slice(leaves.tiles, starts, sizes, allow_negative_indices=False).reshape(k_tiles, size)

    def own_row(x: jax.Array, width: int) -> jax.Array:
        even, odd = jnp.unstack(split_last(x, 2, width), axis=-2)
        return jnp.where(padded_row % 2 == 0, even, odd).reshape(1, x.size // 2)

    shuffle = bit_layouts.shuffle(spec.element, layout, to_prepared=False)
    count, (group, place) = shuffle.words // VECTOR_WORDS, jnp.divmod(pair, shuffle.interleaved)
    starts = ((group * count + lax.iota(jnp.int32, count)) * shuffle.interleaved + place) * _VECTOR_BYTES
    vectors = jax.vmap(lambda start: from_each_tile(start, _VECTOR_BYTES), out_axes=1)(starts)
    words = _move(merge_last(lax.bitcast_convert_type(split_last(vectors, 4), jnp.uint32)), shuffle)
    data = own_row(merge_last(lax.bitcast_convert_type(words, jnp.uint8)), 2 * shuffle.words)
    size = 2 * scales_per_tile(spec)
    scale_bytes = own_row(from_each_tile(4 * _ROW_PAIRS * shuffle.words + pair * size, size), 2)
    zero_points = None
    if spec.has_zero_points:
        blocks = spec.blocks(TILE_K)
        zero_bytes = from_each_tile(tile_bytes(spec) - (_ROW_PAIRS - pair) * blocks, blocks)
        zero_points = row_of(integer_tiles.zero_points_from_tiles(zero_bytes[None], spec), [padded_row % 2])

    own = leaves._replace(
        row_scales=row_of(leaves.row_scales, (*leading, padded_row)),
        float_scales=row_of(leaves.float_scales, (*leading, row // spec.block_rows)),
    )
    return _as_packed(data, scale_bytes, zero_points, *own.floats(), spec, layout, (1, shape[1]), (1, num_shards[1]))


def row_of(leaf: jax.Array | None, position: Sequence[jax.Array]) -> Any:
    """Returns `leaf[position]` with a first axis of size one, or None for a leaf that the format lacks."""
    if leaf is None:
        return None
    # A gather that has an index for every axis, in order, is one for which XLA does not transpose the leaf.
    rest = leaf.shape[len(position) :]
    starts, sizes = (*position, *[jnp.int32(0)] * len(rest)), (*[1] * len(position), *rest)
    return lax.dynamic_slice(leaf, starts, sizes, allow_negative_indices=False).reshape(1, *rest)


def _as_packed(
    data: jax.Array,
    scale_bytes: jax.Array,
    zero_points: jax.Array | None,
    row_scales: jax.Array,
    float_scales: jax.Array | None,
    spec: Spec,
    layout: Layout,
    shape: tuple[int, int],
    num_shards: tuple[int, int],
) -> Packed:
    """Drops the padding of repacked codes and scale bytes, and undoes what the layout does to their values."""
    rows, length = shape[0] // num_shards[0], shape[1] // num_shards[1]
    data = _resized(data, num_shards, rows, spec.capacity(length) * spec.element.bits // 8)
    if spec.has_float_scales:
        assert float_scales is not None
        return Packed(data, float_scales, None)

    if spec.is_integer:
        scales = integer_tiles.scales_from_bytes(scale_bytes, spec)
        zero_points = None if zero_points is None else integer_tiles.by_block(zero_points, spec)
        scales, zero_points = jax.tree.map(
            lambda x: _resized(x, num_shards, rows, spec.blocks(length)), (scales, zero_points)
        )
        if integer_tiles.is_lifted(spec, layout):
            scales = integer_tiles.lifted(scales, resize_shards(row_scales, -1, num_shards[0], rows), storing=False)
        return Packed.of(data, scales, zero_points=zero_points)

    scale_bytes = _resized(scale_bytes, num_shards, rows, spec.blocks(length))
    if spec.is_mx:
        row_scales = resize_shards(row_scales, -1, num_shards[0], rows)
        return Packed(data, _recode_e8m0(scale_bytes, row_scales, spec, layout, storing=False), None)
    return Packed(_flip_signs(data, scale_bytes, spec), scale_bytes, float_scales)


def _resized(x: jax.Array, num_shards: tuple[int, int], rows: int, length: int) -> jax.Array:
    return resize_shards(resize_shards(x, -1, num_shards[1], length), -2, num_shards[0], rows)


def _row_scales(packed: Packed, spec: Spec, layout: Layout, length_mesh_axes: tuple[Hashable, ...]) -> jax.Array:
    """Returns each row's float32 row scale, which is the same on every shard of the row."""

    def max_over_shards(x: jax.Array) -> jax.Array:
        return lax.pmax(x.astype(jnp.int32), length_mesh_axes).astype(x.dtype) if length_mesh_axes else x

    data, scales, tensor_scale = packed.data, packed.scales, packed.tensor_scale
    is_nan = jnp.zeros(data.shape[:-1], bool)
    if (not_finite := np.flatnonzero(~np.isfinite(spec.element.values))).size:
        is_nan = jnp.max(data & 0x7F, axis=-1, initial=0) >= int(not_finite[0])

    if spec.has_float_scales:
        row_scale = scales[..., 0] if spec.block is None else jnp.ones(is_nan.shape, jnp.float32)
    elif spec.has_tensor_scale:
        assert tensor_scale is not None
        row_scale, is_nan = tensor_scale, (scales & 0x7F == E4M3_NAN).any(axis=-1)
    elif spec.is_integer:
        row_scale, is_nan = jnp.ones(is_nan.shape, jnp.float32), ~jnp.isfinite(scales).all(axis=-1)
        if integer_tiles.is_lifted(spec, layout):
            row_scale = power_of_two(max_over_shards(integer_tiles.highest_binade(scales)))
    elif layout.keeps_scales:
        row_scale = jnp.ones(is_nan.shape, jnp.float32)
    elif layout is Layout.FP8:
        by_block, is_used = exponents.fold_exponents(packed, spec)
        greatest = max_over_shards(jnp.max(by_block, axis=-1, initial=_UNUSED, where=is_used))
        exponent = jnp.where(greatest == _UNUSED, 0, exponents.folded_row_exponent(greatest, spec.element))
        is_deep = is_used & (exponent[..., None] - by_block > exponents.greatest_fold_depth(spec.element))
        row_scale = jnp.where(max_over_shards(is_deep.any(axis=-1)), -power_of_two(exponent), power_of_two(exponent))
    else:
        row_scale = power_of_two(max_over_shards(-exponents.row_lift(scales, spec.element)))
    if spec.is_mx:
        is_nan |= (scales == E8M0_NAN).any(axis=-1)
    return jnp.where(max_over_shards(is_nan), np.float32(np.nan), row_scale)


def _recode_e8m0(scales: jax.Array, row_scales: jax.Array, spec: Spec, layout: Layout, storing: bool) -> jax.Array:
    """Converts E8M0 scale bytes to the bytes that the layout's decoder takes, or back if not `storing`."""

    def by_row(byte: jax.Array) -> jax.Array:
        """Returns each row's offset. A NaN row gets 0: it has no exponent to record one, and its results are NaN."""
        return jnp.where(jnp.isnan(row_scales), 0, byte).astype(jnp.uint8)[..., None]

    if layout.keeps_scales:
        return scales
    if layout is not Layout.FP8:  # the decoder takes the exponent of a bfloat16 multiplier
        offset = by_row(exponents.decoding_bias(spec.element) - exponent_of(row_scales))
        return scales + offset if storing else scales - offset
    if spec.element.bits == 4:  # the decoder takes how far the block lies below the row's largest
        return by_row(exponent_of(row_scales) + E8M0_BIAS + exponents.E2M1_TO_E4M3) - scales
    return scales


def _flip_signs(data: jax.Array, scales: jax.Array, spec: Spec) -> jax.Array:
    """Moves negative scales' signs into their E2M1 codes, or back. Kernels ignore a stored scale's sign bit."""
    return merge_last(split_last(data, spec.block_length(0) // 2) ^ ((scales >> 7) * np.uint8(0x88))[..., None])
