// These decoders turn a weight tile of an integer format into 16-bit MMA operands, in registers.
// jax_blockscale/array/integer_tiles.py defines where its scales and zero points lie.
//
// A code is *placed* by masking it into the mantissa of a constant, and a block's zero point is placed likewise. One
// packed FMA takes their difference, which is exact, and one multiplication by the scale rounds it once.
//
// A byte of 4-bit codes holds an even row's and an odd row's. Neither is shifted: the rows have different constants.
#pragma once

#include "common/format/bf16_terms.cuh"
#include "common/format/decode_transposed.cuh"

namespace jbs {

// An `IntegerBlock` decodes two codes at once, to `kTerms` terms of type T. Each of its words has a half for each of
// the two codes. Those are {even row, odd row} at first.
template <Encoding E, bool kHasZeroPoints, class Scale, class T, int kTerms>
class IntegerBlock {
  static constexpr bool kIsFloat16 = kSame<T, float16>;
  static_assert(kTerms == 1 || !kIsFloat16);
  static constexpr u32 kCodeBits = E.bits == 4 ? 0x00f0000f : 0x00ff00ff;
  // A signed code is placed with its sign bit flipped. It is then unsigned, and its zero point is that bit.
  static constexpr u32 kSignBits = kHasZeroPoints ? 0 : kCodeBits & ~(kCodeBits >> 1);
  // The float16 constants are 1024 and 64, in which a code's lowest bit is worth one. A bfloat16 mantissa has no room
  // for a byte, but under a constant of zero any byte reads as itself times 2^-133.
  static constexpr u32 kConstants = !kIsFloat16 ? 0 : E.bits == 4 ? 0x54006400 : 0x64006400;
  // A *unit* multiplies a placed code. In bfloat16 it leaves both rows' codes 2^6 too small.
  static constexpr u32 kUnits = kIsFloat16 ? 0x3c003c00 : E.bits == 4 ? 0x7d007f00 : 0x7f007f00;
  // A float16 scale is the sum of two bfloat16 terms.
  static constexpr int kScaleTerms = kIsFloat16 ? 1 : kExactTerms<Scale>;

 public:
  static constexpr float kAccScale = kIsFloat16 ? 1.f : 64.f;

  // The lowest byte of `zero_points` is the row pair's.
  IntegerBlock(u32 scales, u32 zero_points) : units_(kUnits) {
    const auto stored = __builtin_bit_cast(Pair<Scale>, scales);
    if constexpr (kSame<Scale, T>) {
      scales_ = {scales};
    } else if constexpr (kIsFloat16) {
      // A small scale would lose bits as a float16, so its unit takes a part of its exponent.
      const auto unit = [&](int row) { return fabsf(widen(stored[row])) < 0x1p-8f ? 0x1p-14f : 1.f; };
      const auto rest = [&](int row) { return widen(stored[row]) * (unit(row) < 1 ? 0x1p14f : 1.f); };
      units_ = round_to_f16x2(unit(0), unit(1));
      scales_ = {round_to_f16x2(rest(0), rest(1))};
    } else {
      scales_ = split_into_terms<2>(widen(stored[0]), widen(stored[1]));
    }
    offsets_ = multiply(place_nibbles(kHasZeroPoints ? (zero_points & 0xff) * 0x10001 : 0), units_ ^ kNegation);
  }

  // Returns the block for two codes of one row.
  IntegerBlock of_row(int row) const {
    return mapped([&](u32 word) { return row == 0 ? both_low(word) : both_high(word); });
  }

  // Returns another lane's block. The whole warp must call it.
  IntegerBlock of_lane(u32 lane) const {
    IntegerBlock other = mapped([&](u32 word) { return __shfl_sync(~0u, word, lane); });
    if constexpr (kSame<Scale, T> || !kIsFloat16) {  // these are constants, which need no shuffle
      other.units_ = units_;
      if constexpr (!kHasZeroPoints) other.offsets_ = offsets_;
    }
    return other;
  }

  // Places the 4-bit codes in the lower byte of each half word: the two rows', or with a `row` two of that row's.
  static u32 place_nibbles(u32 word) { return mask_and_flip(word, kCodeBits, kConstants | kSignBits); }
  static u32 place_nibbles(u32 word, int row) {
    const auto own = [&](u32 halves) { return (halves >> 16 * row & 0xffff) * 0x10001; };
    return mask_and_flip(word, own(kCodeBits), own(kConstants | kSignBits));
  }

  // Places the 8-bit codes in the bytes `low` and `high` of a quartet.
  static u32 place_bytes(u32 quartet, u32 low, u32 high) {
    return permute_bytes(quartet ^ 0x80808080, kConstants, 0x5050 | low | high << 8);
  }

  // Returns the terms of two placed codes' values, the larger first. Two terms are within 2^-16 of the value.
  Vector<u32, kTerms> decode(u32 placed) const {
    const u32 whole = multiply_add(placed, units_, offsets_);
    Vector<u32, kTerms> terms{multiply(whole, scales_[kScaleTerms - 1])};
    if constexpr (kScaleTerms == 2) terms[0] = multiply_add(whole, scales_[0], terms[0]);
    if constexpr (kTerms == 2) {
      terms[1] = multiply_add(whole, scales_[0], terms[0] ^ kNegation);  // this difference is exact
      if constexpr (kScaleTerms == 2) terms[1] = multiply_add(whole, scales_[1], terms[1]);
    }
    return terms;
  }

 private:
  static constexpr u32 kNegation = 0x80008000;

  static u32 multiply(u32 a, u32 b) { return kIsFloat16 ? multiply_f16x2(a, b) : multiply_bf16x2(a, b); }
  static u32 multiply_add(u32 a, u32 b, u32 c) {
    return kIsFloat16 ? multiply_add_f16x2(a, b, c) : multiply_add_bf16x2(a, b, c);
  }

  // Returns `word & mask ^ flips`. Written in C++, it takes two instructions.
  static u32 mask_and_flip(u32 word, u32 mask, u32 flips) {
    u32 bits;
    asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(bits) : "r"(word), "r"(mask), "r"(flips));
    return bits;
  }

  IntegerBlock mapped(auto function) const {
    IntegerBlock block = *this;
    block.units_ = function(units_);
    block.offsets_ = function(offsets_);
    static_for<kScaleTerms>([&](int i) { block.scales_[i] = function(scales_[i]); });
    return block;
  }

  u32 units_, offsets_;  // an offset is minus the placed zero point, times the unit
  Vector<u32, kScaleTerms> scales_;
};

// An `IntegerDecoder` serves the forward matmul. A tile has `kBlocks` blocks in each row.
template <Encoding E, int kBlocks, bool kHasZeroPoints, class Scale, class T, int kTerms_>
struct IntegerDecoder : Bf16Decoder {
  using Activation = T;
  using Tile = jbs::Tile<E.bits, kBlocks, kHasZeroPoints * kBlocks>;
  using Block = IntegerBlock<E, kHasZeroPoints, Scale, T, kTerms_>;
  static constexpr int kTerms = kTerms_;
  static constexpr float kAccScale = Block::kAccScale;

  static Vector<Fragment, kTerms> decode(const typename Tile::PackedFragment& packed, int slice) {
    const int index = slice * kBlocks / kSlices;
    const Block block(packed.scales[index], packed.zero_points >> 8 * index);
    Vector<Fragment, kTerms> fragments;
    static_for<4>([&](int i) {
      const int half = i / 2, row = i % 2;
      const u32 placed = E.bits == 4
                             ? Block::place_nibbles(packed.codes[slice] >> 8 * half, row)
                             : Block::place_bytes(packed.codes[(2 * slice + half) % E.bits], 2 * row, 2 * row + 1);
      const auto terms = block.of_row(row).decode(placed);
      static_for<kTerms>([&](int term) { fragments[term][i] = terms[term]; });
    });
    return fragments;
  }
};

// A `TransposedIntegerDecoder` serves a dgrad, as `TransposedDecoder` does. Its scales are whole, so it needs no
// multipliers, and every matrix is regular.
template <class Base, Encoding E>
class TransposedIntegerDecoder : public Base {
  using Block = typename Base::Block;

 public:
  using Tile = typename Base::Tile;
  using Irregular = TransposedIntegerDecoder;
  static constexpr bool kIsRegular = true, kIsMx = false, kLeavesMantissa = false;

  struct PackedFragment {
    u32 quartets[2 * Base::kSlices];
    u32 scales, zero_points;  // of the row pair that this lane serves
  };

  explicit TransposedIntegerDecoder(ColumnPlace at = {})
      : reader_(at),
        pair_(opaque(at.pair)),
        block_(opaque((threadIdx.x % 32 * Base::kSlices + at.step) * Tile::kScaleWords / Base::kSlices)),
        selectors_{opaque(0x1111 * at.half), opaque(0x1111 * (2 + at.half))} {}

  PackedFragment load_fragment(const Tile& tile, const Multipliers&) const {
    PackedFragment packed{.scales = tile.words[128 * E.bits + block_]};
    if constexpr (Tile::kZeroBytes > 0) packed.zero_points = tile.zero_points()[block_];
    static_for<2 * Base::kSlices>([&](int i) { packed.quartets[i] = reader_.load(tile.words, 4 * i); });
    return packed;
  }

  // Returns the terms of the A operand for 16 of the tile's rows, the larger first.
  Vector<Fragment, Base::kTerms> decode(const PackedFragment& packed, int slice) const {
    Vector<Fragment, Base::kTerms> fragments;
    static_for<2>([&](int half) {
      const int index = 2 * slice + half;
      const Block block = Block(packed.scales, packed.zero_points).of_lane(4 * index + pair_);
      static_for<2>([&](int column) {
        const u32 quartet = packed.quartets[index];
        const auto terms =
            block.decode(E.bits == 4 ? Block::place_nibbles(permute_bytes(quartet, 0, selectors_[column]))
                                     : Block::place_bytes(quartet, column, column + 2));
        static_for<Base::kTerms>([&](int i) { fragments[i][2 * half + column] = terms[i]; });
      });
    });
    return fragments;
  }

 private:
  QuartetReader<E> reader_;
  u32 pair_, block_;
  u32 selectors_[2];  // each repeats one column's byte of a word of 4-bit codes
};

}  // namespace jbs
