// This file converts between float32 and *codes*, the bit patterns of a format's elements. A *binade* is the values
// that share an exponent.
//
// The CPU kernels share this file, and choose the encoding at run time. In a GPU kernel the encoding is a constant, and
// the branches fold away.
#pragma once

#include "common/util/numerics.cuh"

namespace jbs {

// An `Encoding` describes an element type. It is filled in from `Encoding.fields` in jax_blockscale/formats.py.
struct Encoding {
  int bits, mantissa_bits, min_exponent, max_exponent;
  int largest_mantissa;  // the 23 mantissa bits of the largest value, as a float32
  bool is_integer;

  float largest() const { return from_bits((max_exponent + 127) << 23 | largest_mantissa); }
  // Returns whether any finite code times `scale` may be beyond `limit`. It allows a factor of two, since the integer
  // format's lowest value is below `-largest()`.
  bool may_exceed(float limit, float scale) const { return 2 * largest() * fabsf(scale) > limit; }
  bool is_fp8() const { return bits == 8 && !is_integer; }

  // Returns the distance between codes at a magnitude that is no more than the largest.
  float step(float magnitude) const {
    return from_bits((larger(to_bits(magnitude) >> 23, min_exponent + 127) - mantissa_bits) << 23);
  }
};

constexpr Encoding kE4m3{8, 3, -6, 8, 0x600000, false};

// Returns 2^exponent as a bfloat16 in both halves of a word.
constexpr u32 two_to_bf16x2(int exponent) { return ((127 + exponent) << 7) * 0x10001; }

// Adding `kRounder` rounds a small number to a whole one, which the sum's low bits then hold.
constexpr float kRounder = 0x1p23f;

// Returns the code that is nearest to a magnitude, with ties to even. Large magnitudes saturate.
__forceinline__ u32 code_of_magnitude(Encoding e, float magnitude) {
  const int binades = e.max_exponent - e.min_exponent + 1, per_binade = 1 << e.mantissa_bits;
  if (binades > 3) {
    magnitude = fminf(magnitude, e.largest());
    const u32 binade = larger(to_bits(magnitude) >> 23, e.min_exponent + 127);
    const u32 rounder = (binade + 23 - e.mantissa_bits) << 23;  // its last place is one step of the binade
    return to_bits(magnitude + from_bits(rounder)) - rounder + (binade - e.min_exponent - 127) * per_binade;
  }
  // The code is linear in each binade and concave overall, so it is the least of those linear functions.
  u32 code = to_bits(kRounder) + (1 << (e.bits - 1)) - 1;
  for (int binade = 0; binade < 3; ++binade) {
    const float slope = from_bits((127 + e.mantissa_bits - e.min_exponent - binade) << 23);
    const u32 line = to_bits(fmaf(magnitude, slope, kRounder + binade * per_binade));
    if (binade < binades && line < code) code = line;
  }
  return code - to_bits(kRounder);
}

// Returns the codes of two values that are not NaN, with the first in the low bits.
__forceinline__ u32 encode(Encoding e, float first, float second) {
  if (e.is_fp8()) return e.mantissa_bits == 3 ? saturate_to_e4m3x2(first, second) : saturate_to_e5m2x2(first, second);
  const auto code = [&](float value) {
    const u32 magnitude = code_of_magnitude(e, fabsf(value)), sign = to_bits(value) >> 31;
    return e.is_integer ? (sign ? -magnitude & 0xff : magnitude) : magnitude + (sign << (e.bits - 1));
  };
  return code(first) + (code(second) << e.bits);
}

// Returns code number `index` of a little-endian stream in the lowest `bits` of a word. The higher bits are not
// cleared.
inline u32 code_at(const u8* stream, int index, int bits) {
  const int byte = index * bits / 8, shift = index * bits % 8;
  return (stream[byte] | (shift + bits > 8 ? stream[byte + 1] << 8 : 0)) >> shift;
}

// Returns the value of the code in the lowest `e.bits` of `code`.
__forceinline__ float decode(Encoding e, u32 code) {
  if (e.is_integer) return int8(code) / float(1 << e.mantissa_bits);
  if (e.is_fp8()) return e.mantissa_bits == 3 ? widen(float8_e4m3fn{u8(code)}) : widen(float8_e5m2{u8(code)});
  const u32 sign = code << (32 - e.bits) & kSignBit, magnitude = code & ((1 << (e.bits - 1)) - 1);
  return widen_f16(sign >> 16 | magnitude << (10 - e.mantissa_bits)) * float(1 << (14 + e.min_exponent));
}

// Returns the value of the code that `code_of_magnitude` gives.
__forceinline__ float nearest_magnitude(Encoding e, float magnitude) {
  magnitude = fminf(magnitude, e.largest());
  const float rounder = e.step(magnitude) * kRounder;
  return magnitude + rounder - rounder;
}

// Returns one of the two representable values around `value`, with the chances that keep the mean. `noise` is uniform
// in (0, 1).
__forceinline__ float round_stochastically(Encoding e, float value, float noise) {
  const float magnitude = fminf(fabsf(value), e.largest()), step = e.step(magnitude);
  const float steps = magnitude * from_bits((254 << 23) - to_bits(step)), whole = floorf(steps);
  return copysignf((whole + (steps - whole > noise)) * step, value);
}

// Returns the noise for one column, with the same bits as `noise` in jax_blockscale/reference/elements.py.
inline float noise_at(u32 column, u32 first_seed, u32 second_seed) {
  u32 hash = column * 0x9e3779b9 + first_seed;
  hash = (hash ^ hash >> 16) * 0x85ebca6b;
  hash = (hash ^ hash >> 13 ^ second_seed) * 0xc2b2ae35;
  return from_bits(hash >> 9 | to_bits(1.f)) - (1.f - 0x1p-24f);
}

}  // namespace jbs
