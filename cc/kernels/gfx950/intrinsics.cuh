// This header replaces common/ptx/intrinsics.cuh on gfx950, and supplies the CUDA built-ins that the portable headers
// use. The original documents each function. The names are declared in `jbs` so that they hide HIP's own, which differ
// between versions.
#pragma once

#include "gfx950/instructions.cuh"

#undef __grid_constant__
#define __grid_constant__

namespace jbs {

struct alignas(8) uint2 {
  u32 x, y;
};
struct alignas(16) uint4 {
  u32 x, y, z, w;
};

// If one argument is an int and the other is unsigned, the result is unsigned.
inline auto min(auto a, auto b) { return a < b ? a : b; }
inline auto max(auto a, auto b) { return a > b ? a : b; }

inline auto __ldg(const auto* from) { return *from; }
inline auto settled(auto* pointer) { return pointer; }
inline void prefetch_to_l1(const void*) {}

// Rounds two values to the nearest `Half`, and packs the first into the low 16 bits.
template <class Half>
inline u32 round_to_halves(float low, float high) {
  using gfx950::Registers;
  return __builtin_bit_cast(u32, __builtin_convertvector(Registers<float, 2>{low, high}, Registers<Half, 2>));
}
inline u32 round_to_bf16x2(float low, float high) { return round_to_halves<__bf16>(low, high); }
inline u32 round_to_f16x2(float low, float high) { return round_to_halves<_Float16>(low, high); }
inline float widen_f16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }

inline u16 saturate_to_e4m3x2(float low, float high) { return nearest_e4m3(low) | nearest_e4m3(high) << 8; }
inline u16 saturate_to_e5m2x2(float low, float high) { return nearest_e5m2(low) | nearest_e5m2(high) << 8; }

inline float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
inline float min_or_nan(float a, float b) { return a < b || a != a ? a : b; }

inline u32 max_u16x2(u32 a, u32 b) {
  using Halves = gfx950::Registers<u16, 2>;
  return __builtin_bit_cast(u32,
                            __builtin_elementwise_max(__builtin_bit_cast(Halves, a), __builtin_bit_cast(Halves, b)));
}
inline u32 min_u16x2(u32 a, u32 b) { return ~max_u16x2(~a, ~b); }
inline u32 signs_as_bytes(u32 low, u32 high) { return spread_signs(low, high); }

// Unlike NVIDIA's instruction, this rounds to float32 before it rounds to bfloat16. That is harmless in
// common/format/blocks_x2.cuh, which multiplies by powers of two.
inline u32 multiply_add_bf16x2(u32 a, u32 b, u32 c) {
  const auto of = [](auto... bits) { return __builtin_fmaf(__builtin_bit_cast(float, bits)...); };
  return round_to_bf16x2(of(a << 16, b << 16, c << 16), of(a & 0xffff0000, b & 0xffff0000, c & 0xffff0000));
}
inline u32 multiply_bf16x2(u32 a, u32 b) { return multiply_add_bf16x2(a, b, 0x80008000); }

inline float nudge(float value, float remainder) {
  return __builtin_bit_cast(float, __builtin_bit_cast(u32, value) + (remainder > 0) - (remainder < 0));
}

inline float fast_exp2(float x) { return gfx950::approximate_exp2(x); }
inline float fast_reciprocal(float x) { return gfx950::approximate_reciprocal(x); }
inline float fast_divide(float a, float b) { return a / b; }

// The portable headers' warp of 32 lanes is half of a wave, whose lanes already run in lockstep.
inline void __syncwarp() { gfx950::order_accesses(); }

template <class T>
inline T __shfl_sync(u32, T value, int from) {
  return __builtin_bit_cast(T, gfx950::from_lane((gfx950::lane() & 32) | from % 32, __builtin_bit_cast(u32, value)));
}
inline auto __shfl_xor_sync(u32 mask, auto value, int flips) {
  return __shfl_sync(mask, value, gfx950::lane() ^ flips);
}
inline auto __shfl_up_sync(u32 mask, auto value, int distance) {
  const int own = gfx950::lane() % 32;
  return __shfl_sync(mask, value, own < distance ? own : own - distance);
}
inline u32 __match_any_sync(u32 mask, u32 value) {
  u32 peers = 0;
  for (int other = 0; other < 32; ++other) peers |= u32(__shfl_sync(mask, value, other) == value) << other;
  return peers;
}

inline uint4 load_column(auto row) {
  const int own = gfx950::lane() % 32;
  u16 column[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) column[i] = __builtin_bit_cast(u16, row(own % 4, i)[own / 4]);
  return __builtin_bit_cast(uint4, column);
}

// Returns the maximum over the lanes whose indices differ only in the bits from `kNearest` up to, but not including,
// `kLanes`.
template <int kLanes, int kNearest = 1>
inline float max_of_lanes(float value) {
#pragma unroll
  for (int distance = kNearest; distance < kLanes; distance *= 2) {
    const u32 other = gfx950::from_lane(gfx950::lane() ^ distance, __builtin_bit_cast(u32, value));
    value = max_or_nan(value, __builtin_bit_cast(float, other));
  }
  return value;
}

template <int kThreads>
inline float max_of_block(float value) {
  constexpr int kWaves = kThreads / gfx950::kLanes;
  __shared__ float by_wave[kWaves];
  by_wave[gfx950::wave()] = max_of_lanes<gfx950::kLanes>(value);
  gfx950::barrier();
  return max_of_lanes<kWaves>(by_wave[threadIdx.x % kWaves]);
}

}  // namespace jbs
