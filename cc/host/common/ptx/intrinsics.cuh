// This header replaces cc/kernels/common/ptx/intrinsics.cuh when the CPU kernels include the portable headers. It is
// found first because cc/host comes before cc/kernels on the include path. The original documents each function.
#pragma once

#include <fenv.h>
#include <math.h>

#include "common/util/bits.cuh"

#define __forceinline__ inline

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

namespace jbs {

// A `KeepingSubnormals` puts the thread in the default floating-point environment while it lives. The portable headers
// need subnormals, which XLA's threads flush to zero.
class KeepingSubnormals {
 public:
  KeepingSubnormals() {
    fegetenv(&callers_);
    fesetenv(FE_DFL_ENV);
  }
  ~KeepingSubnormals() { fesetenv(&callers_); }

 private:
  fenv_t callers_;
};

inline u32 round_to_bf16x2(float low, float high) {
  return nearest_code<8, 7, 0x7f80>(low) | nearest_code<8, 7, 0x7f80>(high) << 16;
}
inline u32 round_to_f16x2(float low, float high) {
  return nearest_code<5, 10, 0x7c00>(low) | nearest_code<5, 10, 0x7c00>(high) << 16;
}
inline u16 saturate_to_e4m3x2(float low, float high) { return nearest_e4m3(low) | nearest_e4m3(high) << 8; }
inline u16 saturate_to_e5m2x2(float low, float high) { return nearest_e5m2(low) | nearest_e5m2(high) << 8; }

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
