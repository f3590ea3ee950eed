// This file runs the sm100 simulator on a CPU. It defines CUDA's built-ins on top of the coroutines of threads.cuh.
#pragma once

// The host's arithmetic intrinsics serve as they are, but its ways of synchronizing threads must be replaced.
#define __syncthreads replaced_syncthreads
#define __syncwarp replaced_syncwarp
#define max_of_lanes replaced_max_of_lanes
#include "common/ptx/intrinsics.cuh"
#undef __syncthreads
#undef __syncwarp
#undef max_of_lanes

#undef __launch_bounds__
#define __launch_bounds__(...)
#define __cluster_dims__(blocks)
#define __device__ static
#define __noinline__

struct int2 {
  int x, y;
};
struct int3 {
  int x, y, z;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

static struct {
  unsigned x;
} gridDim;

#include "threads.cuh"

namespace jbs {

inline auto min(auto a, auto b) { return decltype(a + b)(a) < decltype(a + b)(b) ? a : b; }
inline auto max(auto a, auto b) { return decltype(a + b)(a) > decltype(a + b)(b) ? a : b; }
inline auto __ldg(const auto* from) { return *from; }
inline int __ffs(u32 bits) { return __builtin_ffs(bits); }
inline void __threadfence() {}

inline void __syncwarp() { cpu::gather(0); }
inline void __syncthreads() { cpu::sync_at(cpu::block().barriers[0], cpu::block_threads); }

inline bool __syncthreads_or(bool vote) {
  bool& any = cpu::block().votes[cpu::block().barriers[0].round % 2];
  any |= vote;
  __syncthreads();
  return any;
}

template <class T>
inline T __shfl_sync(u32, T value, int lane) {
  return __builtin_bit_cast(T, cpu::gather(__builtin_bit_cast(u32, value))[lane % 32]);
}
inline auto __shfl_xor_sync(u32 all, auto value, int mask) { return __shfl_sync(all, value, threadIdx.x % 32 ^ mask); }
inline auto __shfl_up_sync(u32 all, auto value, int distance) {
  const int lane = threadIdx.x % 32;
  return __shfl_sync(all, value, lane < distance ? lane : lane - distance);
}

inline u32 __ballot_sync(u32, bool vote) {
  u32 bits = 0;
  const u32* votes = cpu::gather(vote);
  for (int lane = 0; lane < 32; ++lane) bits |= votes[lane] << lane;
  return bits;
}
inline bool __any_sync(u32 all, bool vote) { return __ballot_sync(all, vote) != 0; }

inline u32 __reduce_max_sync(u32, u32 value) {
  const u32* values = cpu::gather(value);
  for (int lane = 0; lane < 32; ++lane) value = max(value, values[lane]);
  return value;
}

template <int kLanes>
inline float max_of_lanes(float value) {
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = max_or_nan(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}

// Returns a shared-memory address. As on a GPU, its high bits hold the CTA's rank in its cluster.
inline u32 __cvta_generic_to_shared(const void* pointer) {
  return cpu::rank() << 24 | static_cast<const u8*>(pointer) - cpu::block().shared;
}

namespace simulator {

using cpu::fail;
inline int own_rank() { return cpu::rank(); }
inline u8* shared_memory(int rank) { return cpu::blocks[rank].shared; }

}  // namespace simulator
}  // namespace jbs

#define sync_threads replaced_sync_threads
#include "common/ptx/warpgroup.cuh"
#undef sync_threads

namespace jbs {
inline void sync_threads(int barrier, int threads) { cpu::sync_at(cpu::block().barriers[barrier], threads); }
}  // namespace jbs
