// This file stands in for cc/kernels/common/ptx/tma.cuh. A copy spoils its destination at once, and fills it later.
#pragma once

#include "../tensor_maps.cuh"
#include "common/ptx/mbarrier_cluster.cuh"

namespace jbs::sm90 {

struct CachePolicy {
  static CachePolicy choose(bool) { return {}; }
};

template <int kBlocks>
  requires(kBlocks == 1)
inline void load_bytes(void* to, const void* from, int bytes, Barrier& barrier, CachePolicy) {
  simulator::require((u64(to) | u64(from) | bytes) % 16 == 0, "a bulk copy is not aligned");
  const auto land = [](const cpu::Copy& copy) {
    memcpy(copy.to, copy.from, copy.bytes);
    static_cast<Barrier*>(copy.barrier)->count_bytes(copy.bytes);
  };
  memset(to, 0xff, bytes);
  cpu::start({land, to, &barrier, from, {}, bytes, blockIdx.x});
}

struct TensorMap {
  void prefetch() const {}

  void load(void* to, int3 at, Barrier& barrier) const {
    const auto land = [](const cpu::Copy& copy) {
      const int bytes = simulator::copy_box(simulator::map_of(copy.from), shared_address(copy.to) & 0x3ffff, copy.at);
      static_cast<Barrier*>(copy.barrier)->count_bytes(bytes);
    };
    const simulator::MapPlan& plan = simulator::map_of(this).plan;
    memset(to, 0xff, plan.box[0] * plan.box[1]);
    cpu::start({land, to, &barrier, this, at, 0, blockIdx.x});
  }
};

// The maps are static, because all threads must see a grid constant at the same address.
template <int kCount>
struct TensorMaps {
  static inline TensorMap maps[kCount];

  const TensorMap& operator[](int index) const { return maps[index]; }
};

}  // namespace jbs::sm90
