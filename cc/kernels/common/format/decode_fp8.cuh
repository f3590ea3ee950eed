// These decoders turn an MX weight tile of the FP8 layout into E4M3 MMA operands, in registers. They fold each block's
// scale, relative to its row's, into the elements. fold_scales.cuh defines folding and deep rows.
#pragma once

#include "common/format/fold_scales.cuh"

namespace jbs {

// `Fp8Decoder` is the base of these decoders. One that folds is constructed from the row scales of a thread's two rows,
// and defines two methods:
// - `decode(packed)` returns a whole tile's operands, which are valid unless either row is deep.
// - `unfold(packed, block)` returns one block's operand with the block's own scales, which is valid for any row.
struct Fp8Decoder {
  using Activation = float8_e4m3fn;
  static constexpr int kSlices = 2;  // each slice is one block of 32
  static constexpr float kAccScale = 1.f;
  using Fragments = Vector<Fragment, kSlices>;

  struct Unfolded {
    Fragment fragment;
    Pair<int> bytes;  // the block's E8M0 scale in each of the two rows
  };

  // These two functions extract bytes by dot products, which run on the multiplier. The unit for permutes and shifts is
  // what limits decoding.
  static int scale_byte(u32 bytes, int row, int block) { return __dp4a(bytes, 1u << 8 * (2 * row + block), 0u); }
  static u32 high_half(u32 word) { return __dp2a_lo(word, 0x100u, 0u); }
  static Pair<int> as_bytes(Pair<float> scales) {
    return {int(to_bits(scales[0]) >> 23 & 0xff), int(to_bits(scales[1]) >> 23 & 0xff)};
  }
};

// An `InPlaceDecoder` stands for E4M3 under float32 scales, which needs no decoding: the MMA reads it from shared
// memory.
template <Encoding E>
struct InPlaceDecoder : Fp8Decoder {
  using Tile = jbs::Tile<E.bits, 0>;
};

// A `DequantizedDecoder` stands for an MX weight that common/quantize/dequant_to_fp8.cuh has already turned into E4M3.
// The MMA reads that from shared memory too.
template <Encoding E>
struct DequantizedDecoder : Fp8Decoder {
  using Tile = jbs::Tile<E.bits, 0>;
};

// This `FoldingDecoder` serves 6-bit and 8-bit codes, which it multiplies by way of float16.
template <Encoding E>
struct FoldingDecoder : Fp8Decoder {
  using Tile = jbs::Tile<E.bits, 1>;

  Pair<int> row_bytes;  // the two rows' scales, as E8M0

  FoldingDecoder() = default;
  explicit FoldingDecoder(Pair<float> scales) : row_bytes(as_bytes(scales)) {}

  Fragments decode(const typename Tile::PackedFragment& packed) const {
    Fragments fragments;
    static_for<2 * kSlices>([&](int i) {
      const int row = i % 2, block = i / 2;
      const int shift = scale_byte(packed.scales[0], row, block) - row_bytes[row];
      put(fragments[block], row, codes_of(packed, row, block), shift);
    });
    return fragments;
  }

  // The whole warp must call `unfold`, since four lanes hold each block.
  Unfolded unfold(const typename Tile::PackedFragment& packed, int block) const {
    Unfolded unfolded;
    static_for<2>([&](int row) {
      const Pair<u32> codes = codes_of(packed, row, block);
      u32 largest = 0;
      if constexpr (OwnScale<E>::kShifts) {
        largest = largest_code(codes);
        static_for<2>([&](int level) { largest = max(largest, __shfl_xor_sync(~0u, largest, 1 << level)); });
      }
      const OwnScale<E> own(largest, scale_byte(packed.scales[0], row, block));
      put(unfolded.fragment, row, codes, own.shift);
      unfolded.bytes[row] = row_bytes[row] == 0xff ? 0xff : own.byte;
    });
    return unfolded;
  }

 private:
  // Returns this thread's codes of one row and block. `block` need not be a constant, so it selects and does not index
  // registers.
  static Pair<u32> codes_of(const typename Tile::PackedFragment& packed, int row, int block) {
    const auto quartet = [&](int i) { return block ? packed.quartet(4 * row + 2 + i) : packed.quartet(4 * row + i); };
    return {quartet(0), quartet(1)};
  }

  static void put(Fragment& fragment, int row, Pair<u32> codes, int shift) {
    const Fold<E> fold(shift);
    static_for<2>([&](int half) { fragment[2 * half + row] = fold(codes[half]); });
  }
};

// This `FoldingDecoder` serves E2M1, whose eight magnitudes, once scaled, are a table for `prmt`. A stored scale byte
// is the block's *gap*: how many powers of two its scale lies below the row's largest. A row is deep if any gap is past
// 11, where some values become subnormal.
template <Encoding E>
  requires(E.bits == 4)
struct FoldingDecoder<E> : Fp8Decoder {
  using Tile = jbs::Tile<E.bits, 1>;

  Pair<int> row_bytes;  // the two rows' scales, as E8M0

  FoldingDecoder() = default;
  explicit FoldingDecoder(Pair<float> scales) : row_bytes(as_bytes(scales)) {}

  static Fragments decode(const typename Tile::PackedFragment& packed) {
    Fragments fragments;
    static_for<2 * kSlices>(
        [&](int i) { put(fragments[i / 2], packed, i % 2, i / 2, scale_byte(packed.scales[0], i % 2, i / 2)); });
    return fragments;
  }

  Unfolded unfold(const typename Tile::PackedFragment& packed, int block) const {
    Unfolded unfolded;
    static_for<2>([&](int row) {
      const int gap = scale_byte(packed.scales[0], row, block);
      put(unfolded.fragment, packed, row, block, kOwnGap);
      unfolded.bytes[row] = row_bytes[row] == 0xff ? 0xff : u8(row_bytes[row] + kOwnGap - gap);
    });
    return unfolded;
  }

 private:
  static constexpr u32 kSigns = 0x80808080;
  static constexpr u32 kLargestTable[2] = {0x6c686000, 0x7c787470};  // 0, 32, 64, 96, 128, 192, 256, 384
  static constexpr int kOwnGap = 6;  // the gap at which the table holds E2M1's own values

  static void put(Fragment& fragment, const typename Tile::PackedFragment& packed, int row, int block, int gap) {
    // Subtracting 8 from a normal E4M3 code halves its value.
    const Pair<u32> table{kLargestTable[0] - gap * 0x08080800u, kLargestTable[1] - gap * 0x08080808u};
    const u32 codes = block ? packed.codes[2 * row + 1] : packed.codes[2 * row];
    const u32 magnitudes = codes & 0x77777777;
    fragment[row] = select_bits(kSigns, codes, permute_bytes(table[0], table[1], magnitudes));
    fragment[2 + row] = select_bits(kSigns, codes << 4, permute_bytes(table[0], table[1], high_half(magnitudes)));
  }
};

}  // namespace jbs
