// This file holds faster forms of the steps in blocks.cuh, for 16-bit values, which give the same results. Most take
// two values in each instruction.
#pragma once

#include "common/format/blocks.cuh"

namespace jbs {

constexpr u32 kBothHalves = 0x10001, kMagnitudes = 0x7fff * kBothHalves;

// Returns the largest magnitude in a run. Magnitudes order as their bits do, with NaN above infinity.
template <class T, int kCount>
  requires(sizeof(T) == 2)
__forceinline__ float largest_magnitude(const Vector<T, kCount>& run) {
  const auto words = __builtin_bit_cast(Vector<u32, kCount / 2>, run);
  u32 halves = 0;
  static_for<kCount / 2>([&](int i) { halves = max_u16x2(halves, words[i] & kMagnitudes); });
  return widen(T{u16(max_u16x2(halves, halves >> 16))});
}

// Returns `code_of_magnitude` of two bfloat16 values. In bfloat16, adding 128 rounds to a whole number.
__forceinline__ u32 codes_of_magnitudes(Encoding e, u32 magnitudes) {
  constexpr u32 kOne = two_to_bf16x2(0), kRounders = two_to_bf16x2(7);
  const int binades = e.max_exponent - e.min_exponent + 1, cut = 7 - e.mantissa_bits;
  if (binades > 3) {
    magnitudes = min_u16x2(magnitudes, (to_bits(e.largest()) >> 16) * kBothHalves);
    const u32 lowest = two_to_bf16x2(e.min_exponent), binade = max_u16x2(magnitudes & 0x7f80 * kBothHalves, lowest);
    const u32 rounders = binade + (cut << 7) * kBothHalves;
    return multiply_add_bf16x2(magnitudes, kOne, rounders) - rounders + ((binade - lowest) >> cut);
  }
  u32 codes = kRounders + ((1 << (e.bits - 1)) - 1) * kBothHalves;
  for (int binade = 0; binade < binades; ++binade) {
    const u32 slope = two_to_bf16x2(e.mantissa_bits - e.min_exponent - binade);
    codes =
        min_u16x2(codes, multiply_add_bf16x2(magnitudes, slope, kRounders + (binade << e.mantissa_bits) * kBothHalves));
  }
  return codes - kRounders;
}

// Returns what `encode_run` does with `ToNearest`, for formats of under eight bits. It can stay in bfloat16, since a
// bfloat16 times a power of two is exact.
template <int kCount>
__forceinline__ auto encode_pairs(Encoding e, PowerOfTwoDivisor divisor, const Vector<bfloat16, kCount>& run) {
  const auto words = __builtin_bit_cast(Vector<u32, kCount / 2>, run);
  const u32 inverse = (to_bits(divisor.inverse) >> 16) * kBothHalves;
  const auto pair = [&](u32 word) {
    const u32 magnitudes = codes_of_magnitudes(e, multiply_bf16x2(word & kMagnitudes, inverse));
    const u32 codes = magnitudes + ((word & ~kMagnitudes) >> (16 - e.bits));
    return codes * (0x10000 + (1 << e.bits)) >> 16;  // closes the gap between the two codes
  };
  Vector<u32, kCount / 4> quartets;
  static_for<kCount / 4>([&](int i) { quartets[i] = pair(words[2 * i]) + (pair(words[2 * i + 1]) << 2 * e.bits); });
  return quartets;
}

// A `ReciprocalDivisor` divides a block of 16-bit values by their float32 scale, in two instructions.
//
// The scale is `amax / largest`, rounded. Such short values times `largest / amax` either lie on a tie between two
// codes, or at least 2^-16 of themselves away from one. So rounding the scale can only break ties, and breaks all of a
// block's the same way. A bias of 2^-20 does that too, and the quotient's own error is far smaller.
class ReciprocalDivisor {
 public:
  ReciprocalDivisor(float scale, float amax, float largest) {
    // The estimate is short, so its products are exact. It is also too small, so that a zero keeps its sign.
    estimate_ = from_bits(to_bits(fast_reciprocal(scale) * (1 - 0x1p-12f)) & ~0xfffu);
    const float remainder = fmaf(-scale, estimate_, 1), boost = scale < 1 ? 0x1p32f : 1;
    const float excess = fmaf(-scale * boost, largest, amax * boost);  // unboosted, it could underflow
    const bool is_exact = excess == 0 || amax < 0x1p-126f * largest;   // the smallest scale is a power of two
    correction_ = fmaf(remainder, remainder, remainder) + (is_exact ? 0 : copysignf(0x1p-20f, excess));
  }

  float for_rounding(float value) const { return fmaf(value * estimate_, correction_, value * estimate_); }

 private:
  float estimate_, correction_;
};

// Returns what `encode_run` does with `ToNearest`, under the float32 scale that was chosen for `amax`.
template <class T, int kCount>
__forceinline__ auto encode_under_float_scale(Encoding e, const auto& scale, float amax, const Vector<T, kCount>& run) {
  if constexpr (sizeof(T) == 2) {
    const BlockScale<float, ReciprocalDivisor> quick{scale.stored, scale.is_finite, {scale.stored, amax, e.largest()}};
    return encode_run(e, quick, widen(run), ToNearest{});
  } else {
    return encode_run(e, scale, widen(run), ToNearest{});
  }
}

// Returns the largest bfloat16 that is no more than `a * b`, or with `excludes_equal` less than it, in both halves of a
// word and with the signs set. The sign of a fused remainder is right even where the remainder underflows.
inline u32 bound_of_product(float a, float b, bool excludes_equal) {
  const float product = a * b;
  const u32 bits = excludes_equal ? to_bits(product) - 1 + (to_bits(fmaf(-a, b, product)) >> 31)
                                  : to_bits(product) - (to_bits(fmaf(a, b, -product)) >> 31);
  return (bits >> 16) * kBothHalves + ~kMagnitudes;
}

// Returns the nearest E2M1 codes of a run over `scale * factor`, without dividing: a code is the number of midpoints
// between codes that its value has passed. `factor` has at most four significant bits.
template <int kCount>
__forceinline__ auto encode_by_midpoints(float scale, float factor, const Vector<bfloat16, kCount>& run) {
  constexpr float kMidpoints[] = {0.25f, 0.75f, 1.25f, 1.75f, 2.5f, 3.5f, 5.f};
  u32 bounds[7];
  // A tie goes to the even code.
  static_for<7>([&](auto i) { bounds[i] = bound_of_product(kMidpoints[i.value] * factor, scale, i % 2 == 1); });

  // This returns the four bits of two values' codes, with each bit as the signs of a word's halves.
  const auto planes = [&](u32 word) {
    const auto is_under = [&](int i) { return bounds[i] - (word & kMagnitudes); };
    const u32 fours = ~is_under(3), twos = fours ^ is_under(1) ^ is_under(5);
    return Vector<u32, 4>{twos ^ is_under(0) ^ is_under(2) ^ is_under(4) ^ is_under(6), twos, fours, word};
  };
  const auto words = __builtin_bit_cast(Vector<u32, kCount / 2>, run);
  Vector<u32, kCount / 4> quartets;
  static_for<kCount / 4>([&](int i) {
    const auto first = planes(words[2 * i]), second = planes(words[2 * i + 1]);
    u32 nibbles = 0;  // one code in each byte, in the nibbles low, high, low, high
    static_for<4>([&](int bit) { nibbles |= signs_as_bytes(first[bit], second[bit]) & 0x10011001u << bit; });
    const u32 joined = nibbles * 0x101;
    quartets[i] = (joined >> 8 & 0xff) | (joined >> 16 & 0xff00);
  });
  return quartets;
}

}  // namespace jbs
