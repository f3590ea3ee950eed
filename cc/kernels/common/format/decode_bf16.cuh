// These decoders turn a weight tile of the bfloat16 layout into bfloat16 MMA operands, in registers.
//
// When a code's sign and magnitude are put at their places in a bfloat16, they read as the code's value times a tiny
// power of two, even for subnormal codes. One multiplication, by a scale that carries the inverse power, finishes the
// decoding.
#pragma once

#include "common/format/codes.cuh"
#include "common/format/weight_tile.cuh"

namespace jbs {

// `Bf16Decoder` is the base of these decoders. Each defines `decode(packed, slice)`, which returns the A operand for
// one MMA's 16 of K. The accumulators must then be multiplied by `kAccScale`.
struct Bf16Decoder {
  using Activation = bfloat16;
  static constexpr int kSlices = 4, kTerms = 1;
  static constexpr float kAccScale = 1.f;
  static constexpr bool kOffersCodes = false;  // whether it also gives codes and scales apart, at less cost
};

// These two functions copy one half of a word to both halves. Written like this, ptxas folds the copy into the
// multiplication's operand.
inline u32 both_low(u32 word) {
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low};}" : "+r"(word));
  return word;
}
inline u32 both_high(u32 word) {
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high};}" : "+r"(word));
  return word;
}

// Returns the bfloat16 multipliers of the {even, odd} rows for one slice. MX scale bytes are stored as bfloat16
// exponents.
inline u32 mx_scales(u32 bytes, int slice) { return (slice < 2 ? bytes << 7 : bytes >> 1) & 0x7f807f80; }

// Three E2M1 codes of each half word reach their place by shifts, and one integer multiplication gathers the scattered
// bits of the fourth.
constexpr u32 kE2m1InPlace = 0x81c081c0, kE2m1Scattered = 0x001b001b, kE2m1Gather = 0x4108;

// Decodes a word of eight E2M1 codes.
inline Fragment decode_e2m1(u32 word, u32 scales) {
  const u32 rotated = __funnelshift_r(word, word, 6);
  const u32 even = both_low(scales), odd = both_high(scales);
  return {multiply_bf16x2(word & kE2m1InPlace, even), multiply_bf16x2(rotated & kE2m1InPlace, odd),
          multiply_bf16x2((rotated << 3) & kE2m1InPlace, even),
          multiply_bf16x2(((word & kE2m1Scattered) * kE2m1Gather) & kE2m1InPlace, odd)};
}

// Puts the 6-bit or 8-bit codes in the bytes `low` and `high` of a quartet at their places in a word. A float code is
// sign-extended, so that one shift places its magnitude and leaves a sign in the top bit. An integer is raised by 128.
template <Encoding E>
inline u32 place_two_bytes(u32 quartet, u32 low, u32 high) {
  if constexpr (E.is_integer) {
    return permute_bytes(quartet ^ 0x80808080, 0, 0x4040 | low | high << 8);
  } else {
    constexpr int kLowestBit = 7 - E.mantissa_bits;
    constexpr u32 kInPlace = (0x8000u | ((1 << (E.bits - 1)) - 1) << kLowestBit) * 0x10001;
    return permute_bytes(quartet, 0, 0x8080 | low * 0x11 | high * 0x1100) << (kLowestBit - (8 - E.bits)) & kInPlace;
  }
}

// Multiplies two placed codes by their scales. Any unsigned byte reads as itself times 2^-133, so the 128 that was
// added to an integer is subtracted as a float.
template <Encoding E>
inline u32 scale_placed(u32 placed, u32 scales) {
  if constexpr (E.is_integer) return multiply_add_bf16x2(placed, scales, multiply_bf16x2(0x80808080, scales));
  return multiply_bf16x2(placed, scales);
}

// Decodes one slice of 6-bit or 8-bit codes.
template <Encoding E>
inline Fragment decode_bytes(const auto& packed, int slice, u32 scales) {
  Fragment fragment;
  static_for<4>([&](int i) {
    const u32 quartet = packed.quartet(2 * slice + i / 2), scale = i % 2 == 0 ? both_low(scales) : both_high(scales);
    fragment[i] = scale_placed<E>(place_two_bytes<E>(quartet, i % 2 * 2, i % 2 * 2 + 1), scale);
  });
  return fragment;
}

template <Encoding E>
struct MxDecoder : Bf16Decoder {
  using Tile = jbs::Tile<E.bits, 1>;

  static Fragment decode(const typename Tile::PackedFragment& packed, int slice) {
    const u32 scales = mx_scales(packed.scales[0], slice);
    if constexpr (E.bits == 4) {
      return decode_e2m1(packed.codes[slice], scales);
    } else {
      return decode_bytes<E>(packed, slice, scales);
    }
  }
};

// An `Nvfp4Decoder` takes scales with no sign: repacking has moved each scale's sign into its codes.
template <Encoding E>
struct Nvfp4Decoder : Bf16Decoder {
  using Tile = jbs::Tile<E.bits, 2>;
  // 448 * 2^126 overflows bfloat16, so the scales carry 2^118 and the accumulators get the rest.
  static constexpr float kAccScale = 256.f;

  static Fragment decode(const typename Tile::PackedFragment& packed, int slice) {
    const u32 bytes = packed.scales[slice / 2];
    return decode_e2m1(packed.codes[slice], widened(slice % 2 == 0 ? bytes << 4 : bytes >> 4));
  }

  // Returns the bfloat16 multipliers for two E4M3 scales, each at bit 4 of its half word. There a scale reads as its
  // value times 2^-120. Multiplying, unlike adding to the exponent, keeps zero and subnormal scales right.
  static u32 widened(u32 in_place) {
    constexpr u32 kTwoTo119 = two_to_bf16x2(119);
    return multiply_bf16x2(multiply_bf16x2(in_place & 0x07f007f0, kTwoTo119), kTwoTo119);
  }
};

// An `UnscaledDecoder` serves formats with float32 scales, which multiply the accumulators and not the elements.
template <Encoding E>
struct UnscaledDecoder : Bf16Decoder {
  using Tile = jbs::Tile<E.bits, 0>;
  // The largest code comes out just under one, so that the accumulators have the range of the activations.
  static constexpr float kAccScale = 2 << E.max_exponent;
  static constexpr u32 kScales = two_to_bf16x2(125 + E.min_exponent - E.max_exponent);

  static Fragment decode(const typename Tile::PackedFragment& packed, int slice) {
    return decode_bytes<E>(packed, slice, kScales);
  }
};

}  // namespace jbs
