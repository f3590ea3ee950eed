// Decoders that turn an MX tile of the FP8 layout into E4M3 MMA operands, in registers. Each block's scale, relative
// to its row's, goes into the elements.
#pragma once

#include "common/format/fold_scales.cuh"

namespace jbs {

// It is made from the row scales of a thread's two channels. `decode(share)` gives a whole tile's operands, unless
// either row is deep. `unfold(share, block)` gives one block's in any case, under its own scales.
struct Fp8Decoder {
  using Activation = float8_e4m3fn;
  static constexpr int kSlices = 2;  // each is one block
  static constexpr float kSumScale = 1.f;
  using Fragments = Vector<Fragment, kSlices>;

  struct Unfolded {
    Fragment fragment;
    Pair<int> bytes;  // E8M0, for each channel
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
      const int shift = scale_byte(share.scales[0], channel, block) - row_bytes[channel];
      put(fragments[block], channel, codes_of(share, channel, block), shift);
    });
    return fragments;
  }

  // The whole warp must call it.
  Unfolded unfold(const typename Tile::Share& share, int block) const {
    Unfolded unfolded;
    static_for<2>([&](int channel) {
      const Pair<u32> codes = codes_of(share, channel, block);
      u32 largest = 0;
      if constexpr (OwnScale<E>::kShifts) {
        largest = largest_code(codes);
        static_for<2>([&](int level) { largest = max(largest, __shfl_xor_sync(~0u, largest, 1 << level)); });
      }
      const OwnScale<E> own(largest, scale_byte(share.scales[0], channel, block));
      put(unfolded.fragment, channel, codes, own.shift);
      unfolded.bytes[channel] = row_bytes[channel] == 0xff ? 0xff : own.byte;
    });
    return unfolded;
  }

 private:
  // `block` need not be a constant, so it indexes no registers.
  static Pair<u32> codes_of(const typename Tile::Share& share, int channel, int block) {
    const auto quartet = [&](int i) {
      return block ? share.quartet(4 * channel + 2 + i) : share.quartet(4 * channel + i);
    };
    return {quartet(0), quartet(1)};
  }

  static void put(Fragment& fragment, int channel, Pair<u32> codes, int shift) {
    const Fold<E> fold(shift);
    static_for<2>([&](int half) { fragment[2 * half + channel] = fold(codes[half]); });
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
        [&](int i) { put(fragments[i / 2], share, i % 2, i / 2, scale_byte(share.scales[0], i % 2, i / 2)); });
    return fragments;
  }

  Unfolded unfold(const typename Tile::Share& share, int block) const {
    Unfolded unfolded;
    static_for<2>([&](int channel) {
      const int depth = scale_byte(share.scales[0], channel, block);
      put(unfolded.fragment, share, channel, block, kOwnDepth);
      unfolded.bytes[channel] = row_bytes[channel] == 0xff ? 0xff : u8(row_bytes[channel] + kOwnDepth - depth);
    });
    return unfolded;
  }

 private:
  static constexpr u32 kSigns = 0x80808080;
  static constexpr u32 kTop[2] = {0x6c686000, 0x7c787470};  // 0, 32, 64, 96, 128, 192, 256, 384
  static constexpr int kOwnDepth = 6;                       // at which the table holds E2M1's own values

  static void put(Fragment& fragment, const typename Tile::Share& share, int channel, int block, int depth) {
    // Taking 8 from a normal E4M3 byte halves it.
    const Pair<u32> table{kTop[0] - depth * 0x08080800u, kTop[1] - depth * 0x08080808u};
    const u32 codes = block ? share.codes[2 * channel + 1] : share.codes[2 * channel];
    const u32 magnitudes = codes & 0x77777777;
    fragment[channel] = select_bits(kSigns, codes, permute_bytes(table[0], table[1], magnitudes));
    fragment[2 + channel] = select_bits(kSigns, codes << 4, permute_bytes(table[0], table[1], high_half(magnitudes)));
  }
};

}  // namespace jbs
