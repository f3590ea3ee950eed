// Decoders turn a prepared weight tile into bfloat16 MMA operands, in registers.
//
// A tile is 64 channels by 64 of K: its codes in thread order, then its scales by channel. Thread t of
// 128 owns channels 2 (t / 4) and 2 (t / 4) + 1. jax_blockscale/array/tiling.py writes this layout.
#pragma once

#include "common/numerics.cuh"

namespace jbs {

constexpr int kTileChannels = 64;
constexpr int kTileDepth = 64;
constexpr int kSliceDepth = 16;  // K of one MMA
constexpr int kTileSlices = kTileDepth / kSliceDepth;

// One thread's share of a 64 x 16 operand: {even channel, odd channel} at k, then the same at k + 8.
struct Fragment {
  u32 pairs[4];
};

// Two bfloat16 products. Subnormal inputs are honoured.
inline u32 multiply_bf16x2(u32 a, u32 b) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// One half of a word in both halves. Written like this, ptxas folds it into the product's operand.
inline u32 both_low(u32 word) {
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low};}" : "+r"(word));
  return word;
}
inline u32 both_high(u32 word) {
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high};}" : "+r"(word));
  return word;
}

// Eight E2M1 codes to bfloat16. A code's sign at bit 15 and its magnitude at bits 8 to 6 read as its
// value times 2^-126, so the scales must carry a large power of two. Three codes of each half word reach
// that place by shifts; one product gathers the scattered bits of the fourth.
inline Fragment decode_e2m1(u32 word, u32 scales) {
  constexpr u32 kInPlace = 0x81c081c0, kScattered = 0x001b001b, kGather = 0x4108;
  const u32 rotated = __funnelshift_r(word, word, 6);
  const u32 even = both_low(scales), odd = both_high(scales);
  return {multiply_bf16x2(word & kInPlace, even), multiply_bf16x2(rotated & kInPlace, odd),
          multiply_bf16x2((rotated << 3) & kInPlace, even),
          multiply_bf16x2(((word & kScattered) * kGather) & kInPlace, odd)};
}

template <int kBlock>
struct alignas(16) E2m1Tile {
  struct alignas(16) Codes {
    u32 words[kTileSlices];
  };
  struct alignas(2 * kTileDepth / kBlock) Scales {
    u32 words[kTileDepth / kBlock / 2];
  };
  struct Share {
    Codes codes;
    Scales scales;
  };

  Codes codes[128];
  Scales scales[kTileChannels / 2];

  Share share(int thread) const { return {codes[thread], scales[thread / 4]}; }
};

// The stored scale bytes are bfloat16 exponents that include the 2^126.
struct Mxfp4Decoder {
  using Tile = E2m1Tile<32>;
  static constexpr float kSumScale = 1.f;

  static Fragment decode(const Tile::Share& share, int slice) {
    const u32 bytes = share.scales.words[0];
    return decode_e2m1(share.codes.words[slice], (slice < 2 ? bytes << 7 : bytes >> 1) & 0x7f807f80);
  }
};

// A scale's sign is already folded into its codes, and a NaN into the row scale.
struct Nvfp4Decoder {
  using Tile = E2m1Tile<16>;
  // 448 * 2^126 overflows bfloat16, so the scales carry 2^118 and the sum gets the rest.
  static constexpr float kSumScale = 256.f;

  static Fragment decode(const Tile::Share& share, int slice) {
    constexpr u32 kTwoTo119 = ((127 + 119) << 7) * 0x10001;
    const u32 bytes = share.scales.words[slice / 2];
    // In place, E4M3 reads as its value times 2^-120. Products, unlike an exponent add, keep zero and
    // subnormal scales right.
    const u32 tiny = (slice % 2 == 0 ? bytes << 4 : bytes >> 4) & 0x07f007f0;
    return decode_e2m1(share.codes.words[slice], multiply_bf16x2(multiply_bf16x2(tiny, kTwoTo119), kTwoTo119));
  }
};

}  // namespace jbs
