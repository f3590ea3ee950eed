// The CDNA4 instructions that the kernels are written on, but for the one in copy.cuh.
#pragma once

#include "common/util/bits.cuh"

namespace jbs::gfx950 {

constexpr int kLanes = 64;

template <class T, int kCount>
using Registers = T __attribute__((ext_vector_type(kCount)));
using Dwordx4 = Registers<int, 4>;
using Codes = Registers<int, 8>;  // 32 of them, from the lowest bit on

inline int lane() { return threadIdx.x % kLanes; }
inline int wave() { return threadIdx.x / kLanes; }

// The other lane must take part.
inline u32 from_lane(int other, u32 word) { return __builtin_amdgcn_ds_bpermute(4 * other, word); }

// Within a unit in the last place. They flush subnormals.
inline float approximate_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
inline float approximate_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

// No instruction: it keeps the compiler from moving accesses past it.
inline void order_accesses() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "wavefront"); }

// The block meets, once each wave's accesses to LDS are done, and all but its last `kInFlight` copies.
// `__syncthreads` would wait for those too.
template <int kInFlight = 0>
__forceinline__ void barrier() {
  static_assert(kInFlight < 64);
  // vmcnt lies in bits 0 to 3, 14 and 15. expcnt, in 4 to 6, is not waited for, and lgkmcnt is zero.
  constexpr int kCounts = kInFlight % 16 | 7 << 4 | kInFlight / 16 << 14;
  order_accesses();
  __builtin_amdgcn_s_waitcnt(kCounts);
  __builtin_amdgcn_s_barrier();
  order_accesses();
}

// As the CBSZ and BLGP fields number them.
enum CodeFormat { kE4M3, kE5M2, kE2M3, kE3M2, kE2M1 };

// Pair number `kPair` of the codes in a word.
template <CodeFormat kFormat, int kPair>
inline Registers<float, 2> widen_pair(u32 codes) {
  static_assert(kFormat == kE4M3 || kFormat == kE5M2 || kFormat == kE2M1);
  if constexpr (kFormat == kE4M3) return __builtin_amdgcn_cvt_pk_f32_fp8(codes, kPair == 1);
  if constexpr (kFormat == kE5M2) return __builtin_amdgcn_cvt_pk_f32_bf8(codes, kPair == 1);
  if constexpr (kFormat == kE2M1) return __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(codes, 1.f, kPair);
}

// `acc += a * transpose(b)`, with `kSize` lines in each of a and b. The whole wave must take part.
//
// A lane holds a part of one `row()` of each, and the lanes of a `group()` hold the same part of K. Its sums are those
// of its own line of b with a few lines of a.
template <int kSize>
struct Mfma {
  static_assert(kSize == 16 || kSize == 32);
  static constexpr int kGroups = kLanes / kSize, kAccumulators = kSize / kGroups;
  using Accumulators = Registers<float, kAccumulators>;

  static int row() { return lane() % kSize; }
  static int group() { return lane() / kSize; }
  // Each four sums are neighbours.
  static int a_row(int index) { return (index / 4 * kGroups + group()) * 4 + index % 4; }

  // Group g gives the E8M0 scale of block g of K, in byte `kByte` of its words. Under 8 bits it holds that block's
  // codes too, but in 8 bits it holds the 16 from 16 g on, in each half of K.
  template <CodeFormat kA, CodeFormat kB, int kByte>
  __forceinline__ static Accumulators multiply_scaled(Codes a, int a_scales, Codes b, int b_scales, Accumulators acc) {
    if constexpr (kSize == 16) {
      return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(a, b, acc, kA, kB, kByte, a_scales, kByte, b_scales);
    } else {
      return __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(a, b, acc, kA, kB, kByte, a_scales, kByte, b_scales);
    }
  }

  // Scales that are the constant zero ask the compiler for the instruction that has none.
  __forceinline__ static Accumulators multiply_e4m3(Codes a, Codes b, Accumulators acc) {
    return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(a, b, acc, kE4M3, kE4M3, 0, 0, 0, 0);
  }

  // In these, group g holds piece g of K.
  __forceinline__ static Accumulators multiply_bfloat16(Dwordx4 a, Dwordx4 b, Accumulators acc) {
    using Halves = Registers<__bf16, 8>;
    if constexpr (kSize == 16) {
      return __builtin_amdgcn_mfma_f32_16x16x32_bf16(Halves(a), Halves(b), acc, 0, 0, 0);
    } else {
      return __builtin_amdgcn_mfma_f32_32x32x16_bf16(Halves(a), Halves(b), acc, 0, 0, 0);
    }
  }
  __forceinline__ static Accumulators multiply_float16(Dwordx4 a, Dwordx4 b, Accumulators acc) {
    using Halves = Registers<_Float16, 8>;
    return __builtin_amdgcn_mfma_f32_16x16x32_f16(Halves(a), Halves(b), acc, 0, 0, 0);
  }
  __forceinline__ static Registers<int, kAccumulators> multiply_int8(Dwordx4 a, Dwordx4 b,
                                                                     Registers<int, kAccumulators> acc) {
    return __builtin_amdgcn_mfma_i32_16x16x64_i8(a, b, acc, 0, 0, 0);
  }
};

}  // namespace jbs::gfx950
