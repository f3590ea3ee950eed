// TMA. Loads report their bytes to a barrier; stores are waited for by the issuing thread.
#pragma once

#include "common/ptx/mbarrier_cluster.cuh"

namespace jbs::sm90 {

struct CachePolicy {
  u64 bits;

  // Data that is read once should not push anything else out of L2.
  static CachePolicy choose(bool read_once) {
    u64 first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
    return {read_once ? first : normal};
  }
};

// To the same place, and the same barrier, in each of a cluster's `kBlocks`; or in this block alone.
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

// Into L2.
inline void prefetch_bytes(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// Coordinates are innermost first. Loads read zeros outside the tensor, and stores drop what lies there.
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

  void store(const void* from, int3 at) const {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(this),
                 "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(from))
                 : "memory");
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  }
};

// A kernel's parameter.
template <int kCount>
struct TensorMaps {
  TensorMap maps[kCount];

  const TensorMap& operator[](int index) const { return maps[index]; }
};

// Returns when all but this thread's latest `kPending` stores have read their shared memory.
template <int kPending>
inline void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace jbs::sm90
