// This file wraps the single instructions on which the portable headers are built. cc/host/common/ptx/intrinsics.cuh
// stands in for it on CPUs, and gfx950/intrinsics.cuh on AMD GPUs.
#pragma once

#include "common/util/bits.cuh"

namespace jbs {

// These two functions round two values to nearest, and put the first in the low half of a word.
inline u32 round_to_bf16x2(float low, float high) {
  u32 bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
inline u32 round_to_f16x2(float low, float high) {
  u32 bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

inline float widen_f16(u16 bits) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
  return wide;
}

#if __CUDA_ARCH__ >= 890
inline u16 saturate_to_e4m3x2(float low, float high) {
  u16 bits;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  return bits;
}
inline u16 saturate_to_e5m2x2(float low, float high) {
  u16 bits;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  return bits;
}

// Returns the two E4M3 codes in one half of a word as two float16 values.
inline u32 widen_e4m3x2(u32 codes, int half) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(codes));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(codes) : "h"(halves[half]));
  return codes;
}
#else
inline u16 saturate_to_e4m3x2(float low, float high) { return nearest_e4m3(low) | nearest_e4m3(high) << 8; }
inline u16 saturate_to_e5m2x2(float low, float high) { return nearest_e5m2(low) | nearest_e5m2(high) << 8; }

inline u32 widen_e4m3x2(u32 codes, int half) {
  // In place in a float16, a code reads as its value over 256. The carry out of NaN's code completes its exponent.
  const u32 high_bytes = __byte_perm(codes, 0, half == 0 ? 0x1404 : 0x3424), magnitudes = high_bytes >> 1 & 0x3f803f80;
  u32 halves = (high_bytes & 0x80008000) | magnitudes | (magnitudes + 0x00800080 & 0x40004000);
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(0x5c005c00));
  return halves;
}
#endif

// Clamps two integers to a byte each, and returns them packed below the low half of `higher`.
inline u32 pack_bytes(int low, int high, u32 higher) {
  asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(higher) : "r"(high), "r"(low));
  return higher;
}

// These two functions propagate a NaN, which `fmaxf` and `fminf` do not.
inline float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
inline float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

inline u32 max_u16x2(u32 a, u32 b) { return __vmaxu2(a, b); }
inline u32 min_u16x2(u32 a, u32 b) { return __vminu2(a, b); }

// Returns a byte for each of the four half words of `low` and `high`: 0xff if its sign is set, and zero otherwise.
inline u32 signs_as_bytes(u32 low, u32 high) {
  asm("prmt.b32 %0, %0, %1, 0xfdb9;" : "+r"(low) : "r"(high));
  return low;
}

// These two functions honour subnormal inputs, which the decoders rely on.
inline u32 multiply_add_bf16x2(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
inline u32 multiply_add_f16x2(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
inline u32 multiply_f16x2(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
inline u32 multiply_bf16x2(u32 a, u32 b) {
#if __CUDA_ARCH__ >= 900
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#else
  return multiply_add_bf16x2(a, b, 0x80008000);  // only adding -0 keeps the sign of a zero
#endif
}

// Returns the float next to a non-negative `value` on the side of a much smaller `remainder`, or `value` itself if the
// remainder is zero.
inline float nudge(float value, float remainder) {
  return __fmaf_rd(remainder, 0x1p-126f, __fmaf_ru(remainder, 0x1p-126f, value));
}

// These three approximations are within two units in the last place. The first two flush subnormals.
inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
inline float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
inline float fast_divide(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// PTX promises only 11 bits of `tanh.approx`. Hopper's is within 8e-6, which a GPU test checks, so only Hopper uses it.
#if __CUDA_ARCH__ == 900
#define JBS_HAS_FAST_TANH
inline float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif

// Forces an address to be computed here. A guarded access to it is then one predicated instruction, and not a branch.
template <class T>
inline T* settled(T* pointer) {
  asm volatile("" ::"l"(pointer));
  return pointer;
}

inline void prefetch_to_l1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

// Loads four 8 by 8 matrices of 16-bit values from shared memory, whose rows are at `row(matrix, index)`. Lane l gets
// column l / 4 of matrix l % 4. The whole warp must call it.
inline uint4 load_column(auto row) {
  const int lane = threadIdx.x % 32;
  uint4 column;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(column.x), "=r"(column.y), "=r"(column.z), "=r"(column.w)
               : "r"(u32(__cvta_generic_to_shared(row(lane / 2 % 4, lane / 8 * 2 + lane % 2))))
               : "memory");
  return column;
}

// Returns the largest value among each `kLanes` adjacent lanes, or NaN if there is one. The whole warp must call it.
template <int kLanes>
inline float max_of_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = max_or_nan(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}

// Returns the largest value in a CTA, whose number of warps must be a power of two. All its threads must call it, and
// only once.
template <int kThreads>
inline float max_of_block(float value) {
  __shared__ float by_warp[kThreads / 32];
  by_warp[threadIdx.x / 32] = max_of_lanes<32>(value);
  __syncthreads();
  return max_of_lanes<kThreads / 32>(by_warp[threadIdx.x % (kThreads / 32)]);
}

}  // namespace jbs
