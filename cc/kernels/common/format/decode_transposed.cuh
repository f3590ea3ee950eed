// A `TransposedDecoder` reads a weight tile of the bfloat16 layout the other way round, for a dgrad. The tile's rows
// are then the contracted axis, and its *columns*, along which the scale blocks run, are the MMA's rows.
//
// Nothing is transposed after decoding. Thread t of a warpgroup takes columns 2 (t / 4) and 2 (t / 4) + 1 of every
// fourth row pair, and the layout keeps each such four codes in one quartet. So a thread loads its quartets straight
// from the tile, and each gives two registers of an A operand. jax_blockscale/array/bit_layouts.py defines the terms.
//
// A warp's 16 columns lie in one block, so it needs one scale for each row. Lane l works out those of row pair l, as
// the block's scale times the row's *multiplier* (jax_blockscale/backends/gpu/matmul/multipliers.py), and the other
// lanes fetch them by shuffles.
//
// A matrix is *regular* if it is finite, its multipliers are below two, and the rows of each tile share their
// multipliers' mantissa. The decoder then applies only powers of two, which is exact, and the accumulators take the
// mantissa. Any other matrix takes the longer decoder, `Irregular`.
#pragma once

#include "common/format/decode_bf16.cuh"

namespace jbs {

// A `ColumnPlace` is where this thread's columns lie in a tile, and which row pair of each four is its own.
struct ColumnPlace {
  u32 step = threadIdx.x / 32 % 4, half = threadIdx.x / 16 % 2, lane = threadIdx.x / 4 % 4, pair = threadIdx.x % 4;

  u32 quartet() const { return 2 * step + half; }
};

// Returns `value` so that ptxas keeps it in a register, and does not compute it again in each step of a mainloop. The
// whole warp must call it.
inline u32 opaque(u32 value) { return __shfl_sync(~0u, value, threadIdx.x % 32); }

inline u32 rotate_right(u32 word, u32 bits) { return __funnelshift_r(word, word, bits); }

// Returns the word that lies `offset` bytes after `words[index]`.
inline u32 word_after(const u32* words, int index, u32 offset) {
  return *reinterpret_cast<const u32*>(reinterpret_cast<const u8*>(words + index) + offset);
}

// A `QuartetReader` finds one thread's codes. `load(words, first_pair)` returns its quartet of the four row pairs from
// `first_pair` on, and `place(quartet, column)` puts one column's {even row, odd row} at their places in a bfloat16.
template <Encoding E, int kBits = E.bits>
struct QuartetReader;

// A word of E2M1 codes holds both halves of a step. They need different instructions in `decode_e2m1`, but here one
// warp decodes both, so they differ only in operands.
template <Encoding E>
struct QuartetReader<E, 4> {
  u32 offset, rotation, scattered, gather, selectors[2];

  explicit QuartetReader(ColumnPlace at)
      : offset(opaque(4 * (16 * at.pair + 4 * at.lane + at.step))),
        rotation(opaque(at.half ? 3 : 6)),
        scattered(opaque(at.half ? kE2m1Scattered : ~0u)),
        gather(opaque(at.half ? kE2m1Gather : 1)),
        // Rotating places the odd row of the first half, but the even row of the second.
        selectors{opaque(at.half ? 0x1054 : 0x5410), opaque(at.half ? 0x3276 : 0x7632)} {}

  u32 load(const u32* words, int first_pair) const { return word_after(words, 16 * first_pair, offset); }
  u32 place(u32 word, int column) const {
    return permute_bytes((word & scattered) * gather, rotate_right(word, rotation), selectors[column]) & kE2m1InPlace;
  }
};

// Each fourth quartet of 6-bit codes is spread over the lowest bits of three words. The others take the same
// instructions, with one word three times.
template <Encoding E>
struct QuartetReader<E, 6> {
  u32 offsets[3], shifts[3];

  explicit QuartetReader(ColumnPlace at) {
    const bool is_spread = at.quartet() % 4 == 3;
    const u32 first = 24 * at.pair + 6 * at.lane + at.quartet() / 4 * 3;
    static_for<3>([&](int i) {
      offsets[i] = opaque(4 * (first + (is_spread ? i : at.quartet() % 4)));
      shifts[i] = opaque(is_spread ? 2 * (i + 1) : 0);
    });
  }

  u32 load(const u32* words, int first_pair) const {
    const auto part = [&](int i) { return word_after(words, 24 * first_pair, offsets[i]) << shifts[i]; };
    return select_bits(0xc0c0c0c0, part(2), select_bits(0x30303030, part(1), part(0)));
  }
  u32 place(u32 quartet, int column) const { return place_two_bytes<E>(quartet, column, column + 2); }
};

// The quartets of 8-bit codes are whole words, and the vectors of eight row pairs alternate.
template <Encoding E>
struct QuartetReader<E, 8> {
  u32 offset;

  explicit QuartetReader(ColumnPlace at) : offset(opaque(4 * (32 * at.quartet() + 4 * at.pair + at.lane))) {}

  u32 load(const u32* words, int first_pair) const {
    return word_after(words, first_pair / 8 * 256 + first_pair % 8 * 4, offset);
  }
  u32 place(u32 quartet, int column) const { return place_two_bytes<E>(quartet, column, column + 2); }
};

// `Multipliers` holds those of a tile's rows.
struct alignas(16) Multipliers {
  Pair<float> by_row_pair[kTileN / 2];

  // Returns the mantissa that they share in a regular matrix, which is from one to two.
  float mantissa() const { return from_bits((to_bits(by_row_pair[0][0]) & 0x007fffff) | to_bits(1.f)); }
};

// `Base` is the forward decoder of the same tiles, whose elements are `E`. With `kRounds`, an irregular matrix's values
// are rounded to bfloat16. The whole warp must construct a `TransposedDecoder`, before the mainloop, and call each of
// its functions.
template <class Base, Encoding E, bool kRounds, bool kIsRegular_ = true>
class TransposedDecoder : public Base {
  static constexpr bool kIsNvfp4 = kSame<Base, Nvfp4Decoder<E>>;

 public:
  using Tile = typename Base::Tile;
  using Irregular = TransposedDecoder<Base, E, kRounds, false>;
  static constexpr bool kIsRegular = kIsRegular_, kIsMx = kSame<Base, MxDecoder<E>>;
  // With `kLeavesMantissa`, the mainloop must apply each tile's `Multipliers::mantissa`. MX scales have none.
  static constexpr bool kLeavesMantissa = kIsRegular && !kIsMx;
  // A scale with a float32 mantissa is the sum of two bfloat16 terms, and so is a value under it.
  static constexpr int kScaleTerms = kIsRegular || kIsMx ? 1 : 2, kTerms = kRounds ? 1 : kScaleTerms;
  using Scales = Vector<u32, kScaleTerms>;  // each term is {even row, odd row}

  // A `PackedFragment` is what one thread takes of a tile.
  struct PackedFragment {
    u32 quartets[2 * Base::kSlices];
    Scales scales;  // of the row pair that this lane serves
  };

  explicit TransposedDecoder(ColumnPlace at = {})
      : reader_(at),
        pair_(opaque(at.pair)),
        scale_offset_(opaque(4 * (kIsNvfp4 ? threadIdx.x % 32 * 2 + at.step / 2 : threadIdx.x % 32))),
        block_selector_(opaque((kIsNvfp4 ? at.step % 2 : at.step / 2) == 0 ? 0x4240 : 0x4341)) {}

  PackedFragment load_fragment(const Tile& tile, const Multipliers& multipliers) const {
    const auto own = load_vector<Pair<float>>(&multipliers.by_row_pair[threadIdx.x % 32]);
    PackedFragment packed;
    if constexpr (kIsRegular) {
      packed.scales = regular_scales(tile, own);
    } else {
      packed.scales = irregular_scales(tile, own);
    }
    static_for<2 * Base::kSlices>([&](int i) { packed.quartets[i] = reader_.load(tile.words, 4 * i); });
    return packed;
  }

  // Returns the terms of the A operand for 16 of the tile's rows, the larger first.
  Vector<Fragment, kTerms> decode(const PackedFragment& packed, int slice) const {
    Vector<Fragment, kTerms> fragments;
    static_for<2>([&](int half) {
      const int index = 2 * slice + half;
      Scales scales;
      static_for<kScaleTerms>([&](int i) { scales[i] = __shfl_sync(~0u, packed.scales[i], 4 * index + pair_); });
      static_for<2>([&](int column) {
        const auto terms = times(reader_.place(packed.quartets[index], column), scales);
        static_for<kTerms>([&](int i) { fragments[i][2 * half + column] = terms[i]; });
      });
    });
    return fragments;
  }

 private:
  // A placed code reads as its value times 2^-kBias.
  static constexpr int kBias = E.is_integer ? 127 : 126 + E.min_exponent;

  // Returns the scale bytes of this lane's row pair, each in the low byte of a half word.
  u32 scale_bytes(const Tile& tile) const {
    return permute_bytes(word_after(tile.words, 128 * E.bits, scale_offset_), 0, block_selector_);
  }

  // Returns the scales by which `Base` would multiply this lane's row pair, times its multipliers' powers of two.
  Scales regular_scales(const Tile& tile, Pair<float> multipliers) const {
    const u32 truncated = permute_bytes(to_bits(multipliers[0]), to_bits(multipliers[1]), 0x7632);
    if constexpr (kIsMx) {
      return {multiply_bf16x2(scale_bytes(tile) << 7, truncated)};
    } else if constexpr (kIsNvfp4) {
      return {multiply_bf16x2(Base::widened(scale_bytes(tile) << 4), truncated & 0xff80ff80)};
    } else {
      return {multiply_bf16x2(Base::kScales, truncated & 0xff80ff80)};
    }
  }

  // Returns the whole scales of this lane's row pair. They do not carry 2^kBias, and so have all of bfloat16's range.
  Scales irregular_scales(const Tile& tile, Pair<float> multipliers) const {
    Pair<float> scales;
    static_for<2>([&](int row) {
      if constexpr (kIsMx) {
        // A row that is not finite has a negated multiplier, and E8M0 bytes that `prepare` has left as they were.
        const float unbias = multipliers[row] < 0 ? -1.f : widen(float8_e8m0fnu{127 - kBias});
        scales[row] = widen(float8_e8m0fnu{u8(scale_bytes(tile) >> 16 * row)}) * unbias;
      } else if constexpr (kIsNvfp4) {
        scales[row] = widen(float8_e4m3fn{u8(scale_bytes(tile) >> 16 * row & 0x7f)}) * (1 / Base::kAccScale);
      } else {
        scales[row] = 1 / Base::kAccScale;
      }
      scales[row] *= multipliers[row];
    });
    Scales terms{round_to_bf16x2(scales[0], scales[1])};
    if constexpr (kScaleTerms == 2) {
      terms[1] = round_to_bf16x2(scales[0] - from_bits(terms[0] << 16), scales[1] - from_bits(terms[0] & 0xffff0000));
    }
    return terms;
  }

  // Returns the values of two `placed` codes, or NaN for a code that is not finite.
  static u32 values_of(u32 placed) {
    const u32 values = scale_placed<E>(placed, two_to_bf16x2(kBias));
    if constexpr (E.bits < 8 || E.is_integer) return values;
    // Such a code reads as more than 1.75 times 2^max_exponent. Only it overflows here, and infinity times zero is NaN.
    constexpr u32 kJustOverflowing = two_to_bf16x2(127 - E.max_exponent) | 0x00090009;
    return multiply_add_bf16x2(multiply_bf16x2(values, kJustOverflowing), 0, values);
  }

  // Returns the terms of `placed` codes times `scales`. Two terms are within 2^-16 of their product.
  static Vector<u32, kTerms> times(u32 placed, Scales scales) {
    if constexpr (kIsRegular) {
      return {scale_placed<E>(placed, scales[0])};
    } else if constexpr (kScaleTerms == 1) {
      return {multiply_bf16x2(values_of(placed), scales[0])};
    } else {
      const u32 values = values_of(placed);
      Vector<u32, kTerms> terms{multiply_add_bf16x2(values, scales[0], multiply_bf16x2(values, scales[1]))};
      if constexpr (kTerms == 2) {
        // A code has at most four bits, so the inner difference is exact.
        terms[1] =
            multiply_add_bf16x2(values, scales[1], multiply_add_bf16x2(values, scales[0], terms[0] ^ 0x80008000));
      }
      return terms;
    }
  }

  QuartetReader<E> reader_;
  u32 pair_, scale_offset_, block_selector_;
};

}  // namespace jbs
