"""Where each bit of a prepared tile's codes lies.

cc/kernels/common/format/weight_tile.cuh and cc/cpu/kernels/decoders.h read them.

A tile is 32 row pairs. A row pair is two neighbouring rows by 64 of K, and feeds four lanes: threads of a
warpgroup, or words of a CPU's vector. Laying it out only moves bits, so one list of moves defines it for JAX and for
every native kernel.
"""

import collections
import enum
import functools
import itertools
from typing import NamedTuple

TILE_N = 64
TILE_K = 64
VECTOR_WORDS = 4

# For each (half, channel), where the first neighbour's mantissa, two exponent bits and sign lie in a word of
# eight E2M1 codes. The second neighbour's lie 16 bits on.
# `decode_e2m1` in cc/kernels/common/format/decode_bf16.cuh undoes it.
_E2M1_BITS = (((6, 7, 8, 15), (12, 13, 14, 21)), ((9, 10, 11, 18), (3, 4, 0, 1)))


class Layout(enum.StrEnum):
    """By the tensor cores or vectors that read it, which give a lane different elements of K."""

    BF16 = "bf16"  # k = 16 slice + 8 half + 2 lane + neighbour
    FP8 = "fp8"  # k = 32 slice + 16 half + 4 lane + neighbour
    SCALED = "scaled"  # block-scaled `mma.sync`, a byte for each code: k as for FP8
    SCALED_FP4 = "scaled_fp4"  # and where both operands have four bits: k = 32 half + 8 lane + neighbour
    LANES = "lanes"  # for CPUs: k = 32 side + 4 quartet + neighbour, in lane 2 channel + side

    @property
    def keeps_scales(self) -> bool:
        """Whether tensor cores take its E8M0 bytes as they are."""
        return self in (Layout.SCALED, Layout.SCALED_FP4)


class Move(NamedTuple):
    """`result[to] |= rotate_left(source[origin], rotation) & mask`, on 32-bit words."""

    to: int
    origin: int
    rotation: int
    mask: int


class Shuffle(NamedTuple):
    """Between a row pair's packed words, the even channel's and then the odd one's, and its words in a tile."""

    words: int
    moves: tuple[Move, ...]
    # This many strips take turns in a tile, a 16-byte piece each. Eight pieces are one matrix of `ldmatrix` or wgmma.
    interleaved: int


@functools.cache
def shuffle(bits: int, layout: Layout, to_prepared: bool) -> Shuffle:
    masks: dict[tuple[int, int, int], int] = collections.defaultdict(int)
    for packed, (row, k, bit) in enumerate(itertools.product(range(2), range(TILE_K), range(bits))):
        prepared = _position(bits, layout, row, k, bit)
        to, origin = (prepared, packed) if to_prepared else (packed, prepared)
        masks[to // 32, origin // 32, (to - origin) % 32] |= 1 << to % 32
    moves = tuple(Move(*key, mask) for key, mask in sorted(masks.items()))
    interleaved = TILE_N // 2 if layout is Layout.LANES else 8 if bits == 8 else 1
    return Shuffle(2 * TILE_K * bits // 32, moves, interleaved)


def _position(bits: int, layout: Layout, row: int, k: int, bit: int) -> int:
    """In the row pair. A lane's 32 codes are eight quartets: what one word holds once each is a byte."""
    if layout is Layout.LANES:  # a piece has a word of each lane
        lane, quartet, byte = 2 * row + k // 32, k // 4 % 8, k % 4
        vector, in_byte = {4: (quartet // 2, 4 * (quartet % 2) + bit), 6: _six_bits(quartet, bit), 8: (quartet, bit)}[
            bits
        ]
        return 32 * (VECTOR_WORDS * vector + lane) + 8 * byte + in_byte
    if layout is Layout.SCALED_FP4:
        return 32 * (4 * (k // 8 % 4) + 2 * (k // 32) + row) + 4 * (k % 8) + bit
    if layout is Layout.BF16:
        slice, half, lane, neighbour = k // 16, k // 8 % 2, k // 2 % 4, k % 2
        quartet, byte = 2 * slice + half, 2 * row + neighbour
        if bits == 4:
            return 32 * (4 * lane + slice) + (_E2M1_BITS[half][row][bit] + 16 * neighbour) % 32
    else:
        half, lane = k // 16 % 2, k // 4 % 4
        quartet, byte = 4 * row + k // 16, k % 4
        if bits == 4 and layout is Layout.SCALED:
            return 32 * (4 * lane + quartet // 2) + 8 * byte + 4 * half + bit
        if bits == 4:  # magnitudes are `prmt` selectors, and a sign lies at or one nibble below its byte's top
            in_word = 8 * byte + 7 - 4 * half if bit == 3 else 16 * half + 4 * byte + bit
            return 32 * (4 * lane + quartet // 2) + in_word
    if bits == 8:
        return 32 * (4 * quartet + lane) + 8 * byte + bit
    word, in_byte = _six_bits(quartet, bit)
    return 32 * (6 * lane + word) + 8 * byte + in_byte


def _six_bits(quartet: int, bit: int) -> tuple[int, int]:
    """A lane's word, and the place in a byte of it.

    Three quartets take the top six bits of three words' bytes, and the fourth the two bits that each has left.
    """
    word, in_byte = (quartet % 4, 2 + bit) if quartet % 4 < 3 else divmod(bit, 2)
    return 3 * (quartet // 4) + word, in_byte
