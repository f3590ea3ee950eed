// This file wraps the instructions, from Hopper on, for mbarriers, clusters and warp specialization.
//
// The CTAs of a cluster have the same layout of shared memory. An object's *twin* is the object at the same offset in
// another CTA, which is named by its `rank` in the cluster.
#pragma once

#include "common/ptx/cp_async.cuh"
#include "common/ptx/pdl.cuh"
#include "common/ptx/warpgroup.cuh"

namespace jbs::sm90 {

// Returns the address of `pointer`'s twin in CTA `rank`.
inline u32 cluster_address(const void* pointer, int rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// Returns `object`'s twin in CTA `rank`.
template <class T>
inline T& twin_of(T& object, int rank) {
  T* twin;
  asm("mapa.u64 %0, %1, %2;" : "=l"(twin) : "l"(&object), "r"(rank));
  return *twin;
}

// Keeps a value in a register, where the compiler would otherwise recompute it in every iteration of a loop.
inline void hold(u32& value) { asm volatile("" : "+r"(value)); }

// Returns true in exactly one thread of a converged warp.
inline bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Arrives at a named barrier of `sync_threads`, without waiting.
inline void arrive_at(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Arrives at the cluster's barrier. The arrival is relaxed: it orders the initialization of mbarriers, but not ordinary
// writes.
inline void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Waits for all the cluster's threads, whose writes are then visible.
inline void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Stores `value` to the twin of `slot` in CTA `rank`.
inline void store_in(int rank, void* slot, u64 value) {
  asm volatile("st.shared::cluster.u64 [%0], %1;" ::"r"(cluster_address(slot, rank)), "l"(value) : "memory");
}

template <int kRegisters>
inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// A `Barrier` is an mbarrier. Its phase ends when all arrivals and all expected bytes are in.
struct Barrier {
  u64 state;

  void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  // Arrives under a predicate. A branch here could merge with a loop's, and cost that loop its uniform registers.
  void arrive_if(bool condition) {
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(shared_address(this)),
        "r"(int(condition))
        : "memory");
  }
  void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  // Arrives on this barrier's twin in CTA `rank`.
  void arrive_in_if(bool condition, int rank) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::"r"(
                     cluster_address(this, rank)),
                 "r"(int(condition))
                 : "memory");
  }
  // Arrives once this thread's `copy_word_if` copies have landed.
  void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  void wait(u32 parity) {
    asm volatile(
        "{.reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra retry;}" ::"r"(
            shared_address(this)),
        "r"(parity)
        : "memory");
  }
  // Waits as `wait` does, and also acquires what other CTAs of the cluster wrote.
  void wait_for_cluster(u32 parity) {
    asm volatile(
        "{.reg .pred done; retry: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;"
        "@!done bra retry;}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

inline void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Makes this thread's shared-memory writes visible to TMA and to asynchronous MMAs.
inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Stores `value` to the twin of `slot` in CTA `rank`, and counts the bytes on the twin of `barrier`.
inline void send(float4* slot, float4 value, Barrier& barrier, int rank) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                   cluster_address(slot, rank)),
               "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(cluster_address(&barrier, rank))
               : "memory");
}

}  // namespace jbs::sm90
