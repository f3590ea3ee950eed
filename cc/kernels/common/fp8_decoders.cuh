// Decoders that turn an MX tile of the FP8 layout into E4M3 MMA operands, in registers. Each block's scale, relative
// to its row's, goes into the elements.
#pragma once

#include "common/fold.cuh"

namespace jbs {

// It is made from the row scales of a thread's two channels. `decode(share)` gives a whole tile's operands, unless
// either row is deep. `unfold(share)` gives them in any case, under their blocks' own scales.
struct Fp8Decoder {
  using Activation = float8_e4m3fn;
  static constexpr int kSlices = 2;  // each is one block
  static constexpr float kSumScale = 1.f;
  using Fragments = Vector<Fragment, kSlices>;

  struct Unfolded {
    Fragments fragments;
    Pair<int> bytes[kSlices];  // E8M0, for each channel
  };

  // Dot products pick these out on the multiplier, since the unit for permutes and shifts limits decoding.
  static int scale_byte(u32 bytes, int channel, int block) {
    return __dp4a(bytes, 1u << 8 * (2 * channel + block), 0u);
  }
  static u32 high_half(u32 word) { return __dp2a_lo(word, 0x100u, 0u); }
  static Pair<int> as_bytes(Pair<float> scales) {
    return {int(to_bits(scales[0]) >> 23 & 0xff), int(to_bits(scales[1]) >> 23 & 0xff)};
  }
};

// E4M3 under float32 scales needs no decoding: the MMA reads it from shared memory.
template <Encoding E>
struct InPlaceDecoder : Fp8Decoder {
  using Tile = jbs::Tile<E.bits, 0>;
};

// Nor does an MX weight that expand.cuh has decoded.
template <Encoding E>
struct ExpandedDecoder : Fp8Decoder {
  using Tile = jbs::Tile<E.bits, 0>;
};

template <Encoding E>
struct FoldingDecoder : Fp8Decoder {
  using Tile = jbs::Tile<E.bits, 1>;

  Pair<int> row_bytes;  // as E8M0

  FoldingDecoder() = default;
  explicit FoldingDecoder(Pair<float> scales) : row_bytes(as_bytes(scales)) {}

  Fragments decode(const typename Tile::Share& share) const {
    Fragments fragments;
    static_for<2 * kSlices>([&](int i) {
      const int channel = i % 2, block = i / 2;
      put(fragments, share, channel, block, scale_byte(share.scales[0], channel, block) - row_bytes[channel]);
    });
    return fragments;
  }

  // The whole warp must call it.
  Unfolded unfold(const typename Tile::Share& share) const {
    Unfolded unfolded;
    static_for<2 * kSlices>([&](int i) {
      const int channel = i % 2, block = i / 2, first = 4 * channel + 2 * block;
      u32 largest = 0;
      if constexpr (OwnScale<E>::kShifts) {
        largest = largest_code(Pair<u32>{share.quartet(first), share.quartet(first + 1)});
        static_for<2>([&](int level) { largest = max(largest, __shfl_xor_sync(~0u, largest, 1 << level)); });
      }
      const OwnScale<E> own(largest, scale_byte(share.scales[0], channel, block));
      put(unfolded.fragments, share, channel, block, own.shift);
      unfolded.bytes[block][channel] = row_bytes[channel] == 0xff ? 0xff : own.byte;
    });
    return unfolded;
  }

 private:
  static void put(Fragments& fragments, const typename Tile::Share& share, int channel, int block, int shift) {
    const Fold<E> fold(shift);
    static_for<2>(
        [&](int half) { fragments[block][2 * half + channel] = fold(share.quartet(4 * channel + 2 * block + half)); });
  }
};

// E2M1's eight magnitudes, scaled, are a table for `prmt`. A stored scale byte is the block's depth: how many powers
// of two it lies below its row's largest. A row is deep if that is ever past 11, where some values are subnormal.
template <Encoding E>
  requires(E.bits == 4)
struct FoldingDecoder<E> : Fp8Decoder {
  using Tile = jbs::Tile<E.bits, 1>;

  Pair<int> row_bytes;  // as E8M0

  FoldingDecoder() = default;
  explicit FoldingDecoder(Pair<float> scales) : row_bytes(as_bytes(scales)) {}

  static Fragments decode(const typename Tile::Share& share) {
    Fragments fragments;
    static_for<2 * kSlices>(
        [&](int i) { put(fragments, share, i % 2, i / 2, scale_byte(share.scales[0], i % 2, i / 2)); });
    return fragments;
  }

  Unfolded unfold(const typename Tile::Share& share) const {
    Unfolded unfolded;
    static_for<2 * kSlices>([&](int i) {
      const int channel = i % 2, block = i / 2, depth = scale_byte(share.scales[0], channel, block);
      put(unfolded.fragments, share, channel, block, kOwnDepth);
      unfolded.bytes[block][channel] = row_bytes[channel] == 0xff ? 0xff : u8(row_bytes[channel] + kOwnDepth - depth);
    });
    return unfolded;
  }

 private:
  static constexpr u32 kSigns = 0x80808080;
  static constexpr u32 kTop[2] = {0x6c686000, 0x7c787470};  // 0, 32, 64, 96, 128, 192, 256, 384
  static constexpr int kOwnDepth = 6;                       // at which the table holds E2M1's own values

  static void put(Fragments& fragments, const typename Tile::Share& share, int channel, int block, int depth) {
    // Taking 8 from a normal E4M3 byte halves it.
    const Pair<u32> table{kTop[0] - depth * 0x08080800u, kTop[1] - depth * 0x08080808u};
    const u32 codes = share.codes[2 * channel + block], magnitudes = codes & 0x77777777;
    fragments[block][channel] = select_bits(kSigns, codes, permute_bytes(table[0], table[1], magnitudes));
    fragments[block][2 + channel] =
        select_bits(kSigns, codes << 4, permute_bytes(table[0], table[1], high_half(magnitudes)));
  }
};

}  // namespace jbs
