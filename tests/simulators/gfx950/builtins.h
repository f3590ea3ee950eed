// This file defines Clang's gfx950 built-ins, and the names that hipRTC provides, so that a kernel builds for the CPU.
#pragma once

#include <math.h>

#include "simulator.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static __attribute__((section("lds")))
#define threadIdx simulator::thread_index
#define blockIdx simulator::block_index

extern "C" __attribute__((weak, visibility("hidden"))) char __start_lds[], __stop_lds[];

namespace simulator {

template <class Accumulators>
Accumulators multiplied(Mfma instruction, Accumulators acc) {
  instruction.acc = &acc;
  mfma(instruction);
  return acc;
}

template <int kSize, int kMmaK, Format kFormat>
auto plain_mfma(auto a, auto b, auto acc, int, int, int) {
  static_assert(sizeof(acc) * kWave == 4 * kSize * kSize && sizeof(a) == 16 && sizeof(b) == 16);
  return multiplied({kSize, kMmaK, {kFormat, &a}, {kFormat, &b}}, acc);
}

template <int kSize, int kMmaK>
auto scaled_mfma(bool has_constant_scales, auto a, auto b, auto acc, int cbsz, int blgp, int a_op_sel,
                 unsigned a_scales, int b_op_sel, unsigned b_scales) {
  static_assert(sizeof(acc) * kWave == 4 * kSize * kSize && sizeof(a) == 32 && sizeof(b) == 32);
  // For two constant zeros, LLVM selects the instruction that has no scales.
  const bool is_scaled = !has_constant_scales || a_scales != 0 || b_scales != 0;
  return multiplied(
      {kSize, kMmaK, {Format(cbsz), &a, a_scales, a_op_sel}, {Format(blgp), &b, b_scales, b_op_sel}, is_scaled}, acc);
}

inline auto widened_pair(Format format, unsigned word, int select) {
  using Pair = float __attribute__((ext_vector_type(2)));
  return Pair{widened(format, word, 2 * select), widened(format, word, 2 * select + 1)};
}

inline float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }

// Returns `x` one ulp off, as the hardware's approximate instructions may be. Powers of two stay exact.
inline float approximate(float x) {
  int exponent;
  return flushed(isnormal(x) && fabsf(frexpf(x, &exponent)) != 0.5f ? nextafterf(x, 0) : x);
}

// Calls `kernel` with the parameters that `values` points to. Braces make the compiler read them from left to right.
template <class... Parameters>
void call(void (*kernel)(Parameters...), void** values) {
  struct InOrder {
    InOrder(void (*kernel)(Parameters...), Parameters... each) { kernel(each...); }
  };
  InOrder{kernel, *static_cast<Parameters*>(*values++)...};
}

}  // namespace simulator

#define JBS_SCALED_MFMA(size, mma_k, a, b, acc, cbsz, blgp, a_op_sel, a_scales, b_op_sel, b_scales)                \
  simulator::scaled_mfma<size, mma_k>(__builtin_constant_p(a_scales) && __builtin_constant_p(b_scales), a, b, acc, \
                                      cbsz, blgp, a_op_sel, a_scales, b_op_sel, b_scales)
#define __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(...) JBS_SCALED_MFMA(16, 128, __VA_ARGS__)
#define __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(...) JBS_SCALED_MFMA(32, 64, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x32_bf16 simulator::plain_mfma<16, 32, simulator::kBf16>
#define __builtin_amdgcn_mfma_f32_32x32x16_bf16 simulator::plain_mfma<32, 16, simulator::kBf16>
#define __builtin_amdgcn_mfma_f32_16x16x32_f16 simulator::plain_mfma<16, 32, simulator::kF16>
#define __builtin_amdgcn_mfma_i32_16x16x64_i8 simulator::plain_mfma<16, 64, simulator::kI8>
#define __builtin_amdgcn_cvt_pk_f32_fp8(word, half) simulator::widened_pair(simulator::kFp8, word, half)
#define __builtin_amdgcn_cvt_pk_f32_bf8(word, half) simulator::widened_pair(simulator::kBf8, word, half)
#define __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(word, scale, byte) \
  (simulator::widened_pair(simulator::kFp4, word, byte) * exp2f(logbf(scale)))
#define __builtin_amdgcn_ds_bpermute simulator::ds_bpermute
#define __builtin_amdgcn_s_waitcnt simulator::s_waitcnt
#define __builtin_amdgcn_s_barrier simulator::s_barrier
#define __builtin_amdgcn_fence(order, scope) simulator::reconverge()
#define __builtin_amdgcn_readfirstlane(value) (value)  // the kernels use it only on uniform values
#define __builtin_amdgcn_exp2f(x) simulator::approximate(exp2f(simulator::flushed(x)))
#define __builtin_amdgcn_rcpf(x) simulator::approximate(1 / simulator::flushed(x))

#define __log2f log2f
#define __popc __builtin_popcount
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline void atomicAdd(unsigned* to, unsigned value) { *to += value; }
inline void __syncthreads() {
  simulator::s_waitcnt(0);
  simulator::s_barrier();
}
