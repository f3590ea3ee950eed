// These decoders turn a weight tile of an integer format into 16-bit MMA operands, in registers.
// jax_blockscale/array/integer_tiles.py defines where its scales and zero points lie.
//
// A code is *placed* by masking it into the mantissa of a constant, and a block's zero point is placed likewise. One
// packed FMA takes their difference, which is exact, and one multiplication by the scale rounds it once. A
// symmetric code under a lifted scale needs only the FMA.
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
  IntegerBlock(u32 scales, u32 zero_points) {
    const auto stored = __builtin_bit_cast(Pair<Scale>, scales);
    if constexpr (kSame<Scale, T>) {
      scales_ = {scales};
    } else if constexpr (kIsFloat16) {
      scales_ = {round_to_f16x2(widen(stored[0]), widen(stored[1]))};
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
    other.units_ = units_;  // constants need no shuffle
    if constexpr (!kHasZeroPoints) other.offsets_ = offsets_;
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

  // Returns two placed codes less their zero points, over `kAccScale`.
  u32 centred(u32 placed) const { return multiply_add(placed, units_, offsets_); }

  // Returns the terms of two placed codes' values, the larger first. Two terms are within 2^-16 of the value.
  Vector<u32, kTerms> decode(u32 placed) const {
    const u32 whole = centred(placed);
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

  u32 units_ = kUnits, offsets_;  // an offset is minus the placed zero point, times the unit
  Vector<u32, kScaleTerms> scales_;
};

// An `IntegerDecoder` serves the forward matmul. A tile has `kBlocks` blocks in each row.
template <Encoding E, int kBlocks_, bool kHasZeroPoints, class Scale, class T, int kTerms_>
struct IntegerDecoder : Bf16Decoder {
  using Activation = T;
  using Tile = jbs::Tile<E.bits, kBlocks_, kHasZeroPoints * kBlocks_>;
  using Packed = typename Tile::PackedFragment;
  using Block = IntegerBlock<E, kHasZeroPoints, Scale, T, kTerms_>;
  static constexpr int kBlocks = kBlocks_, kTerms = kTerms_;
  static_assert(kBlocks <= 2, "a thread loads at most two bytes of zero points");
  static constexpr bool kIsLifted = kSame<Scale, bfloat16>;
  // A row's largest lifted scale comes down to 2^7 for float16, whose range it then fills, and otherwise to one.
  static constexpr int kTopExponent = kIsLifted && kSame<T, float16> ? 7 : 0;
  static constexpr float kAccScale = Block::kAccScale / (1 << kTopExponent);
  // The zero point of a symmetric code is a power of two, so its product with a scale is exact.
  static constexpr bool kIsOneFma = kIsLifted && kSame<T, bfloat16> && !kHasZeroPoints && kTerms == 1;
  static constexpr bool kOffersCodes = !kIsOneFma;

  static Vector<Fragment, kTerms> decode(const Packed& packed, int slice) {
    Vector<Fragment, kTerms> fragments;
    static_for<4>([&](int i) {
      if constexpr (kIsOneFma) {
        // An odd row's 4-bit code is placed 2^4 too high, and the placed zero point is a subnormal.
        const u32 lifted = packed.scales[slice * kBlocks / kSlices];
        const u32 units = E.bits == 4 ? multiply_bf16x2(lifted, 0x3d803f80) : lifted;
        const u32 offsets = multiply_bf16x2(lifted, 0x80008000 | 0x10001 << (E.bits - 1));
        const auto own = i % 2 == 0 ? both_low : both_high;
        fragments[0][i] = multiply_add_bf16x2(place(packed, slice, i), own(units), own(offsets));
      } else {
        const auto terms = block(packed, slice).of_row(i % 2).decode(place(packed, slice, i));
        static_for<kTerms>([&](int term) { fragments[term][i] = terms[term]; });
      }
    });
    return fragments;
  }

  // These two return the factors of what `decode` gives, unrounded, for a mainloop that scales each block's sums.
  static Fragment codes(const Packed& packed, int slice) {
    Fragment fragment;
    static_for<4>([&](int i) { fragment[i] = block(packed, slice).of_row(i % 2).centred(place(packed, slice, i)); });
    return fragment;
  }
  static Vector<float, 2> scales(const Packed& packed, int slice) {
    const auto pair = __builtin_bit_cast(Pair<Scale>, lowered_scales(packed, slice));
    return {widen(pair[0]), widen(pair[1])};
  }

 private:
  // Returns the placed codes for register `i` of a slice's fragment.
  static u32 place(const Packed& packed, int slice, int i) {
    const int half = i / 2, row = i % 2;
    if constexpr (E.bits == 4) {
      return Block::place_nibbles(packed.codes[slice] >> 8 * half, row);
    } else {
      return Block::place_bytes(packed.codes[2 * slice + half], 2 * row, 2 * row + 1);
    }
  }

  static u32 lowered_scales(const Packed& packed, int slice) {
    constexpr u32 kLowering = kTopExponent > 0 ? two_to_bf16x2(kTopExponent - 127) : 0x00400040;  // 2^-127 is subnormal
    const u32 stored = packed.scales[slice * kBlocks / kSlices];
    return kIsLifted ? multiply_bf16x2(stored, kLowering) : stored;
  }

  static Block block(const Packed& packed, int slice) {
    return {lowered_scales(packed, slice), packed.zero_points >> 8 * (slice * kBlocks / kSlices)};
  }
};

// A `TransposedIntegerDecoder` serves a dgrad, as `TransposedDecoder` does. Only lifted scales need multipliers.
// Those are powers of two, so every matrix is regular.
template <class Base, Encoding E>
class TransposedIntegerDecoder : public Base {
  using Block = typename Base::Block;
  static_assert(Base::kTopExponent == 0, "float16 could not hold the scales of all rows");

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

  PackedFragment load_fragment(const Tile& tile, const Multipliers& multipliers) const {
    PackedFragment packed{.scales = tile.words[128 * E.bits + block_]};
    if constexpr (Base::kIsLifted) {
      // A row that is not finite has a negated multiplier, and scales that are not lifted.
      const auto stored = __builtin_bit_cast(Pair<bfloat16>, packed.scales);
      const auto own = load_vector<Pair<float>>(&multipliers.by_row_pair[threadIdx.x % 32]);
      const auto scale = [&](int row) { return widen(stored[row]) * (own[row] < 0 ? -1.f : 0x1p-127f) * own[row]; };
      packed.scales = round_to_bf16x2(scale(0), scale(1));
    }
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
