// A `Cluster` is the one or two CTAs that share each MMA. The first is the *leader*, which issues it.
#pragma once

#include "common/ptx/mbarrier_cluster.cuh"

namespace jbs::sm100 {

template <int kCtas>
struct Cluster {
  static u32 index() { return blockIdx.x / kCtas; }
  static u32 count() { return gridDim.x / kCtas; }
  static int rank() { return blockIdx.x % kCtas; }
  static bool is_leader() { return rank() == 0; }

  // Arrives on the leader's copy of `barrier`, once for the whole warp.
  static void arrive_at_leader(sm90::Barrier& barrier) {
    __syncwarp();
    const bool arrives = threadIdx.x % 32 == 0;
    kCtas == 1 ? barrier.arrive_if(arrives) : barrier.arrive_in_if(arrives, 0);
  }

  // Waits for every thread of the cluster. Ordinary writes become visible only within each CTA.
  static void sync() {
    __syncthreads();
    if constexpr (kCtas > 1) {
      sm90::cluster_arrive();
      sm90::cluster_wait();
    }
  }
};

}  // namespace jbs::sm100
