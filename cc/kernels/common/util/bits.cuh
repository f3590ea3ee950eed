// This file defines the unsigned word types, and software fallbacks for instructions that some targets lack.
#pragma once

namespace jbs {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// Returns the code of a small float format that is nearest to `value`, with ties to even. Magnitudes saturate at the
// code `kHighest`, and NaN gives the positive code of all ones.
template <int kExponentBits, int kMantissaBits, u32 kHighest>
inline u32 nearest_code(float value) {
  constexpr int kCut = 23 - kMantissaBits;
  constexpr u32 kSign = 1 << (kExponentBits + kMantissaBits), kRebias = (128 - (1 << (kExponentBits - 1))) << 23;
  // This float's last place is the format's smallest step, so adding it rounds a value that will be subnormal.
  constexpr u32 kRounder = kRebias + ((kCut + 1) << 23);
  const u32 bits = __builtin_bit_cast(u32, value), magnitude = bits & 0x7fffffff;
  const u32 normal = (magnitude - kRebias + (1 << (kCut - 1)) - 1 + (magnitude >> kCut & 1)) >> kCut;
  const u32 subnormal =
      __builtin_bit_cast(u32, __builtin_bit_cast(float, magnitude) + __builtin_bit_cast(float, kRounder)) - kRounder;
  const u32 code = magnitude < kRebias + (1 << 23) ? subnormal : (normal < kHighest ? normal : kHighest);
  return magnitude > 0x7f800000 ? kSign - 1 : code | (bits >> 31) * kSign;
}

inline u32 nearest_e4m3(float value) { return nearest_code<4, 3, 0x7e>(value); }
inline u32 nearest_e5m2(float value) { return nearest_code<5, 2, 0x7b>(value); }

// Returns a byte for each of the four half words of `low` and `high`: 0xff if its sign is set, and zero otherwise.
inline u32 spread_signs(u32 low, u32 high) {
  return ((low >> 15 & 1) | low >> 31 << 8 | (high >> 15 & 1) << 16 | high >> 31 << 24) * 0xff;
}

}  // namespace jbs
