"""The prepared layout: 64 x 64 tiles in the order in which a warpgroup feeds them to its tensor cores.

Tiles are small, so that any shard or expert is padded little, and a row of tiles is contiguous, so that
a kernel fetches any number of them in one copy. Each holds its codes and then its scale bytes.

Codes   [channel pair 32][lane 4][slice 4][half 2][channel 2][neighbour 2]
        at k = 16 slice + 8 half + 2 lane + neighbour. A (pair, lane) is one thread, and the last three
        axes are its share of one MMA. Eight FP4 codes make a word, their bits placed by `_E2M1_BITS`.
Scales  [channel pair 32][block pair][channel 2][block 2]

An element's value is its code times its stored scale times its row's `row_scales`, which is NaN if any
of the row's scale bytes is. So FP4 tiles always decode to finite values.
"""

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blockscale.array.exponents import exponent_of, power_of_two, row_lift
from jax_blockscale.array.packed import Packed, merge_last, pack_codes, pad_to, split_last, unpack_codes
from jax_blockscale.formats import E4M3, E4M3_NAN, E8M0_BIAS, E8M0_NAN, Scale, Spec

# Raise it with any change to the layout: it is in the leaves' names, so stale checkpoints are refused.
VERSION = 1
TILE_ROWS = 64
TILE_DEPTH = 64

# Stored E8M0 bytes are raised by this much: FP4 codes reach the multiplier as their value times 2^-126.
_STORED_BIAS = 126
# For each (half, channel), where the first neighbour's mantissa, two exponent bits and sign lie in the
# word. The second neighbour's lie 16 bits on. `decode_e2m1` in cc/kernels/common/decoders.cuh undoes it.
_E2M1_BITS = ((6, 7, 8, 15), (12, 13, 14, 21), (9, 10, 11, 18), (3, 4, 0, 1))
_WORD_BITS = [[(bit + 16 * neighbour) % 32 for bit in bits] for bits in _E2M1_BITS for neighbour in range(2)]

# How a tile's (channel, k) splits into axes, and the order in which those axes are stored.
_CODE_AXES, _CODE_ORDER = (32, 2, 4, 2, 4, 2), (0, 4, 2, 3, 1, 5)
_SCALE_ORDER = (0, 2, 1, 3)


class Tiled(NamedTuple):
    tiles: jax.Array  # uint8 [..., row tiles, k tiles, bytes]
    row_scales: jax.Array  # float32 [..., row tiles * 64]
    float_scales: jax.Array | None  # the packed form's float32 scales or tensor scale, untouched


def scales_per_tile(spec: Spec) -> int:
    """Scale bytes for each row of a tile."""
    return 0 if spec.scale is Scale.FLOAT32 else spec.blocks(TILE_DEPTH)


def tile_bytes(spec: Spec) -> int:
    return TILE_ROWS * (TILE_DEPTH * spec.element.bits // 8 + scales_per_tile(spec))


def stored_scale_values(spec: Spec) -> np.ndarray:
    """What each stored scale byte multiplies by."""
    if spec.scale is Scale.E4M3:
        return np.abs(E4M3.values)
    return np.exp2(np.arange(256.0) - E8M0_BIAS - _STORED_BIAS).astype(np.float32)


def in_fragment_order(x: jax.Array) -> jax.Array:
    """Reorders each 64 of the last axis to [half][neighbour][lane][slice], as tiles decode on a CPU."""
    return merge_last(jnp.einsum("...shln->...hnls", split_last(x, 4, 2, 4, 2)), 5)


@functools.partial(jax.jit, static_argnames="spec")
def tile(packed: Packed, spec: Spec) -> Tiled:
    codes = unpack_codes(packed.data, spec.element.bits)
    rows, k_tiles = -(-codes.shape[-2] // TILE_ROWS) * TILE_ROWS, -(-codes.shape[-1] // TILE_DEPTH)

    stored, float_scales = None, packed.tensor_scale
    if spec.scale is Scale.E8M0:
        stored, row_scales = _store_e8m0(packed.scales, spec)
    elif spec.scale is Scale.E4M3:
        assert packed.tensor_scale is not None
        stored, codes = packed.scales, _flip_signs(codes, packed.scales, spec)
        row_scales = jnp.where((stored & 0x7F == E4M3_NAN).any(axis=-1), jnp.nan, packed.tensor_scale)
    else:
        row_scales, float_scales = jnp.ones(codes.shape[:-1], jnp.float32), packed.scales

    ordered = _to_tiles(pad_to(codes, rows, k_tiles * TILE_DEPTH), _CODE_AXES, _CODE_ORDER)
    tiles = _scatter_e2m1(ordered) if spec.element.bits == 4 else pack_codes(ordered, spec.element.bits)
    if stored is not None:
        stored = pad_to(stored, rows, k_tiles * scales_per_tile(spec))
        tiles = jnp.concatenate([tiles, _to_tiles(stored, _scale_axes(spec), _SCALE_ORDER)], axis=-1)
    return Tiled(tiles, pad_to(row_scales, rows), float_scales)


@functools.partial(jax.jit, static_argnames=("spec", "rows", "length"))
def untile(tiled: Tiled, spec: Spec, rows: int, length: int) -> Packed:
    data, stored = jnp.split(tiled.tiles, [TILE_ROWS * TILE_DEPTH * spec.element.bits // 8], axis=-1)
    ordered = _gather_e2m1(data) if spec.element.bits == 4 else unpack_codes(data, spec.element.bits)
    codes = _from_tiles(ordered, _CODE_AXES, _CODE_ORDER)[..., :rows, : spec.capacity(length)]
    if spec.scale is Scale.FLOAT32:
        assert tiled.float_scales is not None
        return Packed(codes, tiled.float_scales, None)

    scales = _from_tiles(stored, _scale_axes(spec), _SCALE_ORDER)[..., :rows, : spec.blocks(length)]
    if spec.scale is Scale.E8M0:
        scales = scales - _e8m0_offset(tiled.row_scales[..., :rows])
    else:
        codes = _flip_signs(codes, scales, spec)
    return Packed(pack_codes(codes, spec.element.bits), scales, tiled.float_scales)


def _store_e8m0(scales: jax.Array, spec: Spec) -> tuple[jax.Array, jax.Array]:
    row_scales = jnp.where((scales == E8M0_NAN).any(axis=-1), jnp.nan, power_of_two(-row_lift(scales, spec.element)))
    return scales + _e8m0_offset(row_scales), row_scales


def _e8m0_offset(row_scales: jax.Array) -> jax.Array:
    """A NaN row has no exponent to record an offset in, and its products do not matter."""
    return jnp.where(jnp.isnan(row_scales), 0, _STORED_BIAS - exponent_of(row_scales)).astype(jnp.uint8)[..., None]


def _flip_signs(codes: jax.Array, scales: jax.Array, spec: Spec) -> jax.Array:
    """Moves negative scales' signs into their codes, or back. Kernels ignore a stored scale's sign bit."""
    return codes ^ jnp.repeat(scales >> 7 << 3, spec.block_length(codes.shape[-1]), axis=-1)


def _scale_axes(spec: Spec) -> tuple[int, ...]:
    return (TILE_ROWS // 2, 2, scales_per_tile(spec) // 2, 2)


def _to_tiles(x: jax.Array, axes: tuple[int, ...], order: tuple[int, ...]) -> jax.Array:
    """[..., rows, columns] to [..., row tiles, column tiles, entries]. The first two `axes` split rows."""
    *leading, rows, columns = x.shape
    x = x.reshape(*leading, rows // TILE_ROWS, TILE_ROWS, columns // (width := int(np.prod(axes[2:]))), width)
    x = split_last(merge_last(x.swapaxes(-3, -2)), *axes[1:])
    return merge_last(_permute_last(x, order), len(axes))


def _from_tiles(x: jax.Array, axes: tuple[int, ...], order: tuple[int, ...]) -> jax.Array:
    *leading, row_tiles, column_tiles, entries = x.shape
    x = _permute_last(x.reshape(*x.shape[:-1], *(axes[i] for i in order)), tuple(np.argsort(order)))
    x = x.reshape(*leading, row_tiles, column_tiles, TILE_ROWS, width := entries // TILE_ROWS)
    return x.swapaxes(-3, -2).reshape(*leading, row_tiles * TILE_ROWS, column_tiles * width)


def _permute_last(x: jax.Array, order: tuple[int, ...]) -> jax.Array:
    first = x.ndim - len(order)
    return x.transpose(*range(first), *(first + i for i in order))


def _scatter_e2m1(codes: jax.Array) -> jax.Array:
    eight = jnp.unstack(split_last(codes, 8).astype(jnp.uint32), axis=-1)
    placed = ((code >> i & 1) << to for code, bits in zip(eight, _WORD_BITS, strict=True) for i, to in enumerate(bits))
    return merge_last(lax.bitcast_convert_type(functools.reduce(operator.or_, placed), jnp.uint8))


def _gather_e2m1(data: jax.Array) -> jax.Array:
    words = lax.bitcast_convert_type(split_last(data, 4), jnp.uint32)[..., None]
    positions = np.array(_WORD_BITS, np.uint32).T
    bits = ((words >> lax.broadcast_to_rank(at, words.ndim) & 1) << i for i, at in enumerate(positions))
    return merge_last(functools.reduce(operator.or_, bits).astype(jnp.uint8))
