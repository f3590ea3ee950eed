// Stands in for cc/kernels/common/intrinsics.cuh, and for CUDA's built-ins, in a build for the host.
#pragma once

#include <fenv.h>
#include <math.h>

#include <vector>

#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __forceinline__ inline

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
static thread_local struct {
  unsigned x;
} blockIdx, threadIdx;

inline float rsqrtf(float x) { return 1 / sqrtf(x); }

namespace jbs {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// The nearest code of a binary format, ties to even, and at most `highest`.
inline u32 nearest_code(float value, int exponent_bits, int mantissa_bits, u32 highest) {
  const u32 sign = 1u << (exponent_bits + mantissa_bits);
  if (isnan(value)) return sign - 1;
  const int min_exponent = 2 - (1 << (exponent_bits - 1));
  const double magnitude = fmin(fabs(double(value)), 0x1p200);
  const int exponent = magnitude < ldexp(1, min_exponent) ? min_exponent : ilogb(magnitude);
  const double code = rint(ldexp(magnitude, mantissa_bits - exponent)) + ldexp(exponent - min_exponent, mantissa_bits);
  return u32(fmin(code, highest)) | (signbit(value) ? sign : 0);
}

inline u32 round_to_bf16x2(float low, float high) {
  return nearest_code(low, 8, 7, 0x7f80) | nearest_code(high, 8, 7, 0x7f80) << 16;
}
inline u32 round_to_f16x2(float low, float high) {
  return nearest_code(low, 5, 10, 0x7c00) | nearest_code(high, 5, 10, 0x7c00) << 16;
}
inline u16 saturate_to_e4m3x2(float low, float high) {
  return nearest_code(low, 4, 3, 0x7e) | nearest_code(high, 4, 3, 0x7e) << 8;
}
inline u16 saturate_to_e5m2x2(float low, float high) {
  return nearest_code(low, 5, 2, 0x7b) | nearest_code(high, 5, 2, 0x7b) << 8;
}

inline float widen_f16(u16 bits) {
  const int exponent = bits >> 10 & 31, mantissa = bits & 1023;
  const float finite = exponent == 0 ? ldexpf(mantissa, -24) : ldexpf(1024 + mantissa, exponent - 25);
  return copysignf(exponent < 31 ? finite : mantissa == 0 ? INFINITY : NAN, bits >> 15 ? -1 : 1);
}

inline float max_or_nan(float a, float b) { return isnan(a) || isnan(b) ? NAN : fmaxf(a, b); }
inline float min_or_nan(float a, float b) { return isnan(a) || isnan(b) ? NAN : fminf(a, b); }

inline float fast_exp2(float x) { return exp2f(x); }
// One place off, as the instruction may be. Powers of two are exact there too.
inline float fast_reciprocal(float x) {
  int exponent;
  return isnormal(1 / x) && fabsf(frexpf(x, &exponent)) != 0.5f ? nextafterf(1 / x, 0) : 1 / x;
}
inline float fast_divide(float a, float b) { return a / b; }

inline auto settled(auto* pointer) { return pointer; }

// Threads run one after another, so each block runs twice: first to learn what its lanes exchange.
static thread_local std::vector<float> exchanged[256];
static thread_local unsigned exchanges;
static thread_local bool is_rehearsal;

template <int kLanes>
inline float max_of_lanes(float value) {
  if (is_rehearsal) return exchanged[threadIdx.x].push_back(value), value;
  for (int lane = 0; lane < kLanes; ++lane) value = max_or_nan(value, exchanged[threadIdx.x ^ lane].at(exchanges));
  return ++exchanges, value;
}

inline void run_grid(unsigned blocks, auto kernel) {
  fenv_t callers;
  fegetenv(&callers);
  fesetenv(FE_DFL_ENV);  // XLA's threads flush subnormals
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (auto& values : exchanged) values.clear();
    for (bool rehearsing : {true, false}) {
      for (is_rehearsal = rehearsing, threadIdx.x = 0; threadIdx.x < 256; ++threadIdx.x) exchanges = 0, kernel();
    }
  }
  fesetenv(&callers);
}

}  // namespace jbs
