// Stands in for cc/kernels/common/intrinsics.cuh where a CPU kernel uses the portable headers.
#pragma once

#include <fenv.h>
#include <math.h>

#define __forceinline__ inline

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

namespace jbs {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// The portable headers need subnormals, which XLA's threads flush.
class KeepingSubnormals {
 public:
  KeepingSubnormals() { fegetenv(&callers_), fesetenv(FE_DFL_ENV); }
  ~KeepingSubnormals() { fesetenv(&callers_); }

 private:
  fenv_t callers_;
};

// The nearest code of a binary format, ties to even, and at most `kHighest`.
template <int kExponentBits, int kMantissaBits, u32 kHighest>
inline u32 nearest_code(float value) {
  constexpr int kCut = 23 - kMantissaBits;
  constexpr u32 kSign = 1 << (kExponentBits + kMantissaBits), kRebias = (128 - (1 << (kExponentBits - 1))) << 23;
  // Its last place is the format's smallest step.
  constexpr u32 kRounder = kRebias + ((kCut + 1) << 23);
  const u32 bits = __builtin_bit_cast(u32, value), magnitude = bits & 0x7fffffff;
  const u32 normal = (magnitude - kRebias + (1 << (kCut - 1)) - 1 + (magnitude >> kCut & 1)) >> kCut;
  const u32 subnormal = __builtin_bit_cast(u32, fabsf(value) + __builtin_bit_cast(float, kRounder)) - kRounder;
  const u32 code = magnitude < kRebias + (1 << 23) ? subnormal : (normal < kHighest ? normal : kHighest);
  return magnitude > 0x7f800000 ? kSign - 1 : code | (bits >> 31) * kSign;
}

inline u32 round_to_bf16x2(float low, float high) {
  return nearest_code<8, 7, 0x7f80>(low) | nearest_code<8, 7, 0x7f80>(high) << 16;
}
inline u32 round_to_f16x2(float low, float high) {
  return nearest_code<5, 10, 0x7c00>(low) | nearest_code<5, 10, 0x7c00>(high) << 16;
}
inline u16 saturate_to_e4m3x2(float low, float high) {
  return nearest_code<4, 3, 0x7e>(low) | nearest_code<4, 3, 0x7e>(high) << 8;
}
inline u16 saturate_to_e5m2x2(float low, float high) {
  return nearest_code<5, 2, 0x7b>(low) | nearest_code<5, 2, 0x7b>(high) << 8;
}

inline float widen_f16(u16 bits) {
  const u32 magnitude = bits & 0x7fff, sign = u32(bits >> 15) << 31;
  const u32 finite =
      magnitude < 0x400 ? __builtin_bit_cast(u32, int(magnitude) * 0x1p-24f) : (magnitude << 13) + (112 << 23);
  return __builtin_bit_cast(float, sign | (magnitude < 0x7c00 ? finite : magnitude << 13 | 0x7f800000));
}

inline float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
inline float min_or_nan(float a, float b) { return a < b || a != a ? a : b; }

inline float nudge(float value, float remainder) {
  return __builtin_bit_cast(float, __builtin_bit_cast(u32, value) + (remainder > 0) - (remainder < 0));
}

inline float fast_reciprocal(float x) { return 1 / x; }

}  // namespace jbs
