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
  using Fragments = Vector<Fragment, kSlices>;

  static int scale_byte(u32 bytes, int channel, int block) {
    return permute_bytes(bytes, 0, 0x4440 + 2 * channel + block);
  }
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
// of two it lies below its row's largest.
template <Encoding E>
  requires(E.bits == 4)
struct FoldingDecoder<E> : Fp8Decoder {
  using Tile = jbs::Tile<E.bits, 1>;

  FoldingDecoder() = default;
  explicit FoldingDecoder(Pair<float>) {}

  static Fragments decode(const typename Tile::Share& share) {
    // Taking 8 from a normal E4M3 byte halves it.
    Fragments fragments =
        look_up(share, [](u32 depth) { return Pair<u32>{kTop[0] - depth * 0x08080800, kTop[1] - depth * 0x08080808}; });
    // Past a depth of 11 some are subnormal. Trained weights hardly ever are; the empty asm keeps this a branch.
    const u32 depths = share.scales[0];
    if ((depths | (depths + 0x04040404)) & 0xf0f0f0f0) [[unlikely]] {
      asm volatile("");
      fragments = look_up(share, [](int depth) {
        const Fold<kE4m3> fold(-depth);
        return Pair<u32>{fold(kTop[0]), fold(kTop[1])};
      });
    }
    return fragments;
  }

 private:
  static constexpr u32 kSigns = 0x80808080;
  static constexpr u32 kTop[2] = {0x6c686000, 0x7c787470};  // 0, 32, 64, 96, 128, 192, 256, 384

  __forceinline__ static Fragments look_up(const typename Tile::Share& share, auto table_at) {
    Fragments fragments;
    static_for<2 * kSlices>([&](int i) {
      const int channel = i % 2, block = i / 2;
      const Pair<u32> table = table_at(scale_byte(share.scales[0], channel, block));
      const u32 codes = share.codes[2 * channel + block], magnitudes = codes & 0x77777777;
      fragments[block][channel] = select_bits(kSigns, codes, permute_bytes(table[0], table[1], magnitudes));
      fragments[block][2 + channel] =
          select_bits(kSigns, codes << 4, permute_bytes(table[0], table[1], magnitudes >> 16));
    });
    return fragments;
  }
};

}  // namespace jbs
