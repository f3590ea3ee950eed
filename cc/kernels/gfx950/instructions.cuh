// This header wraps the CDNA4 instructions that the gfx950 kernels use, except the copy in copy.cuh.
//
// The kernels use AMD's terms. A wave is 64 lanes that run in lockstep, like a CUDA warp. LDS is a block's shared
// memory. An MFMA is a matrix multiply-add that a whole wave executes.
#pragma once

#include "common/util/bits.cuh"

namespace jbs::gfx950 {

constexpr int kLanes = 64;

template <class T, int kCount>
using Registers = T __attribute__((ext_vector_type(kCount)));
using Dwordx4 = Registers<int, 4>;  // 16 bytes: an operand of a 16-bit or int8 MFMA
using Codes = Registers<int, 8>;    // 32 codes, packed from the lowest bit: an operand of the scaled MFMA

inline int lane() { return threadIdx.x % kLanes; }
inline int wave() { return threadIdx.x / kLanes; }

// Returns the `word` of lane `other`, which must also be executing this call.
inline u32 from_lane(int other, u32 word) { return __builtin_amdgcn_ds_bpermute(4 * other, word); }

// These two approximations are accurate to one unit in the last place, and flush subnormals.
inline float approximate_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
inline float approximate_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

// Keeps the compiler from moving memory accesses across this point. It emits no instruction.
inline void order_accesses() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "wavefront"); }

// Synchronises the block. Each wave first waits for its own LDS accesses, and for all but its latest `kInFlight`
// copies. `__syncthreads` would wait for those copies too.
template <int kInFlight = 0>
__forceinline__ void barrier() {
  static_assert(kInFlight < 64);
  // In the immediate of s_waitcnt, vmcnt takes bits 0 to 3, 14 and 15. expcnt, in bits 4 to 6, is set so as not to
  // wait, and lgkmcnt is zero.
  constexpr int kCounts = kInFlight % 16 | 7 << 4 | kInFlight / 16 << 14;
  order_accesses();
  __builtin_amdgcn_s_waitcnt(kCounts);
  __builtin_amdgcn_s_barrier();
  order_accesses();
}

// The enumerators have the values of the scaled MFMA's CBSZ and BLGP fields.
enum CodeFormat { kE4M3, kE5M2, kE2M3, kE3M2, kE2M1 };

// Returns pair number `kPair` of the codes in a word, as floats.
template <CodeFormat kFormat, int kPair>
inline Registers<float, 2> widen_pair(u32 codes) {
  static_assert(kFormat == kE4M3 || kFormat == kE5M2 || kFormat == kE2M1);
  if constexpr (kFormat == kE4M3) return __builtin_amdgcn_cvt_pk_f32_fp8(codes, kPair == 1);
  if constexpr (kFormat == kE5M2) return __builtin_amdgcn_cvt_pk_f32_bf8(codes, kPair == 1);
  if constexpr (kFormat == kE2M1) return __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(codes, 1.f, kPair);
}

// An `Mfma` computes `acc += a * transpose(b)`, where a and b each have `kSize` rows of K values. The whole wave must
// take part.
//
// A lane holds a slice of row `row()` of a, and the same slice of that row of b. The `kSize` lanes of a `group()` hold
// the same slice of K. A lane's accumulators pair its own row of b with a few rows of a.
template <int kSize>
struct Mfma {
  static_assert(kSize == 16 || kSize == 32);
  static constexpr int kGroups = kLanes / kSize, kAccumulators = kSize / kGroups;
  using Accumulators = Registers<float, kAccumulators>;

  static int row() { return lane() % kSize; }
  static int group() { return lane() / kSize; }
  // Returns the row of a that the lane's accumulator number `index` belongs to. Each four accumulators have consecutive
  // rows.
  static int a_row(int index) { return (index / 4 * kGroups + group()) * 4 + index % 4; }

  // Multiplies block-scaled operands. Group g supplies the E8M0 scale of block g of K, in byte `kByte` of `a_scales`
  // and `b_scales`. For FP4 and FP6 it also holds that block's codes. For FP8 it instead holds the 16 codes from 16 g
  // on, in each half of K.
  template <CodeFormat kA, CodeFormat kB, int kByte>
  __forceinline__ static Accumulators multiply_scaled(Codes a, int a_scales, Codes b, int b_scales, Accumulators acc) {
    if constexpr (kSize == 16) {
      return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(a, b, acc, kA, kB, kByte, a_scales, kByte, b_scales);
    } else {
      return __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(a, b, acc, kA, kB, kByte, a_scales, kByte, b_scales);
    }
  }

  // Multiplies E4M3 operands. Scales that are the constant zero make the compiler choose the unscaled instruction.
  __forceinline__ static Accumulators multiply_e4m3(Codes a, Codes b, Accumulators acc) {
    return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(a, b, acc, kE4M3, kE4M3, 0, 0, 0, 0);
  }

  // In the three MFMAs below, group g holds bytes 16 g to 16 g + 15 of each row.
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
