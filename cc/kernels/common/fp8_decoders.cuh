// Decoders that turn an MX tile of the FP8 layout into E4M3 MMA operands, in registers. Each block's scale, relative
// to its row's, goes into the elements.
#pragma once

#include "common/fold.cuh"

namespace jbs {

// It is made from the row scales of a thread's two channels. `decode(share)` gives a whole tile's operands.
struct Fp8Decoder {
  using Activation = float8_e4m3fn;
  static constexpr int kSlices = 2;
  static constexpr float kSumScale = 1.f;
  static constexpr bool kHasDeepRows = false;
  using Fragments = Vector<Fragment, kSlices>;

  // Dot products pick these out on the multiplier, since the unit for permutes and shifts limits decoding.
  static int scale_byte(u32 bytes, int channel, int block) {
    return __dp4a(bytes, 1u << 8 * (2 * channel + block), 0u);
  }
  static u32 high_half(u32 word) { return __dp2a_lo(word, 0x100u, 0u); }
};

// E4M3 under float32 scales needs no decoding: the MMA reads it from shared memory.
template <Encoding E>
struct InPlaceDecoder : Fp8Decoder {
  using Tile = jbs::Tile<E.bits, 0>;
};

template <Encoding E>
struct FoldingDecoder : Fp8Decoder {
  using Tile = jbs::Tile<E.bits, 1>;

  Pair<int> row_bytes;  // as E8M0

  FoldingDecoder() = default;
  explicit FoldingDecoder(Pair<float> scales)
      : row_bytes{int(to_bits(scales[0]) >> 23), int(to_bits(scales[1]) >> 23)} {}

  template <bool>
  Fragments decode(const typename Tile::Share& share) const {
    Fragments fragments;
    static_for<2 * kSlices>([&](int i) {
      const int channel = i % 2, block = i / 2;
      const Fold<E> fold(scale_byte(share.scales[0], channel, block) - row_bytes[channel]);
      static_for<2>([&](int half) {
        fragments[block][2 * half + channel] = fold(share.quartet(4 * channel + 2 * block + half));
      });
    });
    return fragments;
  }
};

// E2M1's eight magnitudes, scaled, are a table for `prmt`. A stored scale byte is the block's depth: how many powers
// of two it lies below its row's largest. Past a depth of 11 some values are subnormal; a row that has any is marked
// by a negative scale, and needs `decode<true>`.
template <Encoding E>
  requires(E.bits == 4)
struct FoldingDecoder<E> : Fp8Decoder {
  using Tile = jbs::Tile<E.bits, 1>;
  static constexpr bool kHasDeepRows = true;

  FoldingDecoder() = default;
  explicit FoldingDecoder(Pair<float>) {}

  template <bool kIsDeep>
  static Fragments decode(const typename Tile::Share& share) {
    Fragments fragments;
    static_for<2 * kSlices>([&](int i) {
      const int channel = i % 2, block = i / 2;
      const Pair<u32> table = table_at<kIsDeep>(scale_byte(share.scales[0], channel, block));
      const u32 codes = share.codes[2 * channel + block], magnitudes = codes & 0x77777777;
      fragments[block][channel] = select_bits(kSigns, codes, permute_bytes(table[0], table[1], magnitudes));
      fragments[block][2 + channel] =
          select_bits(kSigns, codes << 4, permute_bytes(table[0], table[1], high_half(magnitudes)));
    });
    return fragments;
  }

 private:
  static constexpr u32 kSigns = 0x80808080;
  static constexpr u32 kTop[2] = {0x6c686000, 0x7c787470};  // 0, 32, 64, 96, 128, 192, 256, 384

  template <bool kIsDeep>
  static Pair<u32> table_at(int depth) {
    if constexpr (kIsDeep) {
      const Fold<kE4m3> fold(-depth);
      return {fold(kTop[0]), fold(kTop[1])};
    } else {  // taking 8 from a normal E4M3 byte halves it
      return {kTop[0] - depth * 0x08080800u, kTop[1] - depth * 0x08080808u};
    }
  }
};

}  // namespace jbs
