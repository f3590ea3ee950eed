"""This module defines where each bit of a prepared tile's codes lies.

A tile is 32 row pairs. A *row pair* is two adjacent rows (N) by 64 of K, and feeds four *lanes*: four threads of a
warpgroup, or four words of a CPU's vector. A lane's 32 codes form eight *quartets*, each the four codes that fill one
32-bit word once every code is widened to a byte.

Repacking only moves bits, so one list of moves defines it for JAX and for every native kernel. The tiles are read by
cc/kernels/common/format/weight_tile.cuh and cc/cpu/kernels/decoders.h.
"""

import collections
import enum
import functools
import itertools
from typing import NamedTuple

from jax_blockscale.formats import Encoding

TILE_N = 64
TILE_K = 64
VECTOR_WORDS = 4

# In the BF16 layout, a word holds eight E2M1 codes, two for each (half, row). This table gives the bits of the first
# code's mantissa, two exponent bits and sign. The second code's lie 16 bits further on, modulo 32.
# `decode_e2m1` in cc/kernels/common/format/decode_bf16.cuh undoes this order.
_E2M1_BITS = (((6, 7, 8, 15), (12, 13, 14, 21)), ((9, 10, 11, 18), (3, 4, 0, 1)))


class Layout(enum.StrEnum):
    """A `Layout` is an order of bits, named for the tensor cores or vectors that read it.

    Each gives a lane different elements of K. In the formulas, `step` counts a tile's MMAs along K, `half` is the half
    of one MMA's K, `side` is the half of the tile's K, and `i` counts consecutive elements.
    """

    BF16 = "bf16"  # k = 16 step + 8 half + 2 lane + i
    FP8 = "fp8"  # k = 32 step + 16 half + 4 lane + i
    SCALED = "scaled"  # for block-scaled `mma.sync` with a byte for each code: k as for FP8
    SCALED_FP4 = "scaled_fp4"  # for block-scaled `mma.sync` of two 4-bit operands: k = 32 half + 8 lane + i
    LANES = "lanes"  # for CPUs: k = 32 side + 4 quartet + i, in lane 2 row + side

    @property
    def keeps_scales(self) -> bool:
        """Tells whether the tensor cores take this layout's E8M0 bytes as they are."""
        return self in (Layout.SCALED, Layout.SCALED_FP4)


class Move(NamedTuple):
    """A `Move` does `result[to] |= rotate_left(source[origin], rotation) & mask` on 32-bit words."""

    to: int
    origin: int
    rotation: int
    mask: int


class Shuffle(NamedTuple):
    """A `Shuffle` lists the moves between a row pair's packed words and its words in a tile, in one direction.

    The packed words are the even row's and then the odd row's.
    """

    words: int  # the number of 32-bit words in a row pair
    moves: tuple[Move, ...]
    # The number of row pairs whose 16-byte vectors alternate in a tile. Eight vectors are a `ldmatrix` or wgmma matrix.
    interleaved: int


@functools.cache
def shuffle(element: Encoding, layout: Layout, to_prepared: bool) -> Shuffle:
    """Returns the shuffle of these codes from the packed form to `layout`, or back if not `to_prepared`."""
    bits = element.bits
    masks: dict[tuple[int, int, int], int] = collections.defaultdict(int)
    for packed, (row, k, bit) in enumerate(itertools.product(range(2), range(TILE_K), range(bits))):
        prepared = _position(element, layout, row, k, bit)
        to, origin = (prepared, packed) if to_prepared else (packed, prepared)
        masks[to // 32, origin // 32, (to - origin) % 32] |= 1 << to % 32
    moves = tuple(Move(*key, mask) for key, mask in sorted(masks.items()))
    interleaved = TILE_N // 2 if layout is Layout.LANES else 8 if bits == 8 else 1
    return Shuffle(2 * TILE_K * bits // 32, moves, interleaved)


def _position(element: Encoding, layout: Layout, row: int, k: int, bit: int) -> int:
    """Returns the bit offset, within a prepared row pair, of one `bit` of the code at (`row`, `k`)."""
    bits = element.bits
    if layout is Layout.LANES:  # a 16-byte vector has one word of each lane
        lane, quartet, byte = 2 * row + k // 32, k // 4 % 8, k % 4
        by_width = {4: (quartet // 2, 4 * (quartet % 2) + bit), 6: _six_bits(quartet, bit), 8: (quartet, bit)}
        vector, in_byte = by_width[bits]
        return 32 * (VECTOR_WORDS * vector + lane) + 8 * byte + in_byte
    if layout is Layout.SCALED_FP4:
        return 32 * (4 * (k // 8 % 4) + 2 * (k // 32) + row) + 4 * (k % 8) + bit
    if layout is Layout.BF16:
        step, half, lane, i = k // 16, k // 8 % 2, k // 2 % 4, k % 2
        quartet, byte = 2 * step + half, 2 * row + i
        if bits == 4 and element.is_integer:  # a byte is {even row, odd row}, as a byte of zero points is
            return 32 * (4 * lane + step) + 16 * i + 8 * half + 4 * row + bit
        if bits == 4:
            return 32 * (4 * lane + step) + (_E2M1_BITS[half][row][bit] + 16 * i) % 32
    else:
        half, lane = k // 16 % 2, k // 4 % 4
        quartet, byte = 4 * row + k // 16, k % 4
        if bits == 4 and layout is Layout.SCALED:
            return 32 * (4 * lane + quartet // 2) + 8 * byte + 4 * half + bit
        if bits == 4:  # magnitudes are `prmt` selectors, and a sign lies at or one nibble below its byte's top bit
            in_word = 8 * byte + 7 - 4 * half if bit == 3 else 16 * half + 4 * byte + bit
            return 32 * (4 * lane + quartet // 2) + in_word
    if bits == 8:
        return 32 * (4 * quartet + lane) + 8 * byte + bit
    word, in_byte = _six_bits(quartet, bit)
    return 32 * (6 * lane + word) + 8 * byte + in_byte


def _six_bits(quartet: int, bit: int) -> tuple[int, int]:
    """Returns which of a lane's words holds a `bit` of a quartet of 6-bit codes, and its place in a byte.

    Three quartets take the top six bits of three words' bytes, and the fourth the two bits that each has left.
    """
    word, in_byte = (quartet % 4, 2 + bit) if quartet % 4 < 3 else divmod(bit, 2)
    return 3 * (quartet // 4) + word, in_byte
