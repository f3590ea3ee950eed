// This file wraps the Tensor Memory Accelerator (TMA), which copies asynchronously between global and shared memory.
//
// A load reports its bytes to an mbarrier, on which any thread can wait. Only the thread that issued a store can wait
// for it.
#pragma once

#include "common/ptx/mbarrier_cluster.cuh"

namespace jbs::sm90 {

struct CachePolicy {
  u64 bits;

  // Returns the L2 policy for a load. Data that is read once is evicted first, so that it pushes nothing else out.
  static CachePolicy choose(bool read_once) {
    u64 first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
    return {read_once ? first : normal};
  }
};

// Copies contiguous bytes to shared memory. With `kBlocks` above one, the copy is multicast to the same offset, and the
// same barrier, in each CTA of the cluster.
template <int kBlocks>
inline void load_bytes(void* to, const void* from, int bytes, Barrier& barrier, CachePolicy policy) {
  if constexpr (kBlocks == 1) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
            "r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(shared_address(&barrier)), "l"(policy.bits)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], "
        "%4;" ::"r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(shared_address(&barrier)), "h"(u16((1 << kBlocks) - 1))
        : "memory");
  }
}

// Prefetches contiguous bytes into L2.
inline void prefetch_bytes(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// A `TensorMap` is a TMA descriptor, which the launcher encodes. Coordinates are innermost first. Loads read zeros
// outside the tensor, and stores drop what lies outside it.
struct alignas(64) TensorMap {
  u8 opaque[128];

  void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

  void load(void* to, int4 at, Barrier& barrier) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(to)),
        "l"(this), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&barrier))
        : "memory");
  }

  void load(void* to, int3 at, Barrier& barrier) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
            "r"(shared_address(to)),
        "l"(this), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(&barrier))
        : "memory");
  }

  void load(void* to, int3 at, Barrier& barrier, CachePolicy policy) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
        "l"(this), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(&barrier)), "l"(policy.bits)
        : "memory");
  }

  // Prefetches a box into L2.
  void prefetch(int3 at) const {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(this), "r"(at.x), "r"(at.y),
                 "r"(at.z));
  }

  void store(const void* from, int3 at) const {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(this),
                 "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(from))
                 : "memory");
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  }
};

// `TensorMaps` is the kernel parameter that holds all of a kernel's descriptors.
template <int kCount>
struct TensorMaps {
  TensorMap maps[kCount];

  const TensorMap& operator[](int index) const { return maps[index]; }
};

// Waits until all but this thread's latest `kPending` stores have read their shared memory.
template <int kPending>
inline void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace jbs::sm90
