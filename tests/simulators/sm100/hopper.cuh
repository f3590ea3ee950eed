// This file runs the sm100 simulator on a Hopper GPU. Only tcgen05, and TMA's packed 4- and 6-bit types, are simulated
// there: barriers, clusters and all other copies are real. Tensor memory lies in global memory.
#pragma once

#include "common/format/weight_tile.cuh"

namespace jbs::simulator {

__noinline__ inline void fail(const char* rule) {
  printf("block %d, thread %d: %s\n", blockIdx.x, threadIdx.x, rule);
  __trap();
}

inline int own_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

inline u32 in_block(const void* pointer) { return shared_address(pointer) & 0x3ffff; }

// Returns a generic pointer to address 0 of the shared memory of one CTA in this cluster.
inline u8* shared_memory(int rank) {
  extern __shared__ __align__(1024) u8 memory[];
  u64 twin = reinterpret_cast<u64>(memory);
  if (rank != own_rank()) asm volatile("mapa.u64 %0, %0, %1;" : "+l"(twin) : "r"(rank));
  return reinterpret_cast<u8*>(twin - in_block(memory));
}

}  // namespace jbs::simulator

#include "tensor_maps.cuh"

namespace jbs::simulator {

// A `Tenancy` locks a simulated SM for one CTA. Host threads share a stream, so another call's kernel may follow this
// one and start early. It must then wait for its SM.
__device__ int is_taken[kSms];
struct Tenancy {
  Tenancy() {
    require(blockIdx.x < kSms, "more blocks than SMs");
    while (threadIdx.x == 0 && atomicExch(&is_taken[blockIdx.x], 1)) __nanosleep(200);
    __threadfence();
    __syncthreads();
  }
  ~Tenancy() {
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) atomicExch(&is_taken[blockIdx.x], 0);
  }
};

// Waits on an mbarrier, but fails after some seconds, so that a deadlock ends.
__noinline__ inline void wait_patiently(const void* barrier, u32 parity) {
  for (u32 iterations = 0, is_done = 0; !is_done; __nanosleep(200)) {
    require(++iterations < 1 << 24, "a deadlock");
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(is_done)
                 : "r"(shared_address(barrier)), "r"(parity)
                 : "memory");
  }
  after_wait();
}

// Does a TMA load in software if its tensor map has a packed type, and returns whether it did.
__noinline__ inline bool load_if_packed(const void* handle, void* to, int3 at, const void* barrier) {
  if (!is_packed(map_of(handle))) return false;
  const int bytes = copy_box(map_of(handle), in_block(to), at);
  __threadfence();
  asm volatile("mbarrier.complete_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
  return true;
}

}  // namespace jbs::simulator
