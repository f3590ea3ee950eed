// This file stands in for cc/kernels/common/ptx/intrinsics.cuh, so that a whole GPU kernel builds for the host. It adds
// CUDA's built-ins, and the intrinsics that cc/host lacks.
#pragma once

#include <setjmp.h>

#include <vector>

#define fast_reciprocal exact_reciprocal
#include "../../../../../cc/host/common/ptx/intrinsics.cuh"
#undef fast_reciprocal

#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __shared__ static thread_local

static thread_local struct {
  unsigned x;
} blockIdx, threadIdx;

inline float rsqrtf(float x) { return 1 / sqrtf(x); }

namespace jbs {

inline float fast_exp2(float x) { return exp2f(x); }
// Returns the reciprocal one ulp off, as the instruction may. Powers of two are exact, as they are on a GPU.
inline float fast_reciprocal(float x) {
  int exponent;
  return isnormal(1 / x) && fabsf(frexpf(x, &exponent)) != 0.5f ? nextafterf(1 / x, 0) : 1 / x;
}
inline float fast_divide(float a, float b) { return a / b; }

inline u32 by_halves(auto operation, auto... words) {
  return operation((words & 0xffff)...) | operation((words >> 16)...) << 16;
}
inline u32 max_u16x2(u32 a, u32 b) {
  return by_halves([](u32 x, u32 y) { return x > y ? x : y; }, a, b);
}
inline u32 min_u16x2(u32 a, u32 b) {
  return by_halves([](u32 x, u32 y) { return x < y ? x : y; }, a, b);
}
inline u32 signs_as_bytes(u32 low, u32 high) { return spread_signs(low, high); }
inline u32 multiply_add_bf16x2(u32 a, u32 b, u32 c) {
  return by_halves([](auto... x) { return round_to_bf16x2(fmaf(__builtin_bit_cast(float, x << 16)...), 0); }, a, b, c);
}
inline u32 multiply_bf16x2(u32 a, u32 b) { return multiply_add_bf16x2(a, b, 0x80008000); }

inline auto settled(auto* pointer) { return pointer; }

inline uint4 load_column(auto row) {
  u16 column[8];
  for (int i = 0; i < 8; ++i) column[i] = __builtin_bit_cast(u16, row(threadIdx.x % 4, i)[threadIdx.x % 32 / 4]);
  return __builtin_bit_cast(uint4, column);
}

// Threads run one after another, each as far as the first barrier that the others have not reached. The whole CTA then
// starts again from the top, and passes one more barrier each time, until all threads get through.
static thread_local std::vector<std::vector<float>> shared_values;
static thread_local unsigned syncs, complete_syncs, block_threads;
static thread_local jmp_buf next_thread;

// Acts as a barrier for the CTA, and returns the `value` that each thread brought to it.
inline const std::vector<float>& sync_and_share(float value) {
  if (syncs < complete_syncs) return shared_values[syncs++];
  if (shared_values.size() == syncs) shared_values.emplace_back(block_threads);
  shared_values[syncs][threadIdx.x] = value;
  _longjmp(next_thread, 1);
}

inline void __syncthreads() { sync_and_share(0); }
inline void __syncwarp() { sync_and_share(0); }  // stronger than on a GPU: it waits for the whole CTA

template <int kLanes>
inline float max_of_lanes(float value) {
  if (kLanes == 1) return value;
  const std::vector<float>& values = sync_and_share(value);
  for (int lane = 0; lane < kLanes; ++lane) value = max_or_nan(value, values.at(threadIdx.x ^ lane));
  return value;
}

template <int kThreads>
inline float max_of_block(float value) {
  return max_of_lanes<kThreads>(value);
}

inline void run_grid(unsigned blocks, unsigned threads, auto kernel) {
  const KeepingSubnormals scope;
  for (block_threads = threads, blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    shared_values.clear();
    for (complete_syncs = 0; complete_syncs <= shared_values.size(); ++complete_syncs) {
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
        if (syncs = 0; _setjmp(next_thread) == 0) kernel();
      }
    }
  }
}

}  // namespace jbs
