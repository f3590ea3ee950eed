// This file stands in for cc/kernels/common/ptx/mbarrier_cluster.cuh on a CPU.
#pragma once

#include "../state.cuh"
#include "common/ptx/pdl.cuh"

namespace jbs::sm90 {

inline bool elect_one() {
  __syncwarp();
  return threadIdx.x % 32 == 0;
}

inline void cluster_arrive() {}
inline void cluster_wait() { cpu::sync_at(cpu::cluster_sync, cpu::cluster_blocks * cpu::block_threads); }
inline void fence_barrier_init() {}
void fence_async_proxy();

// A `Barrier` simulates an mbarrier. Its phase completes when no arrivals are `pending` and no `bytes` are expected.
// `mark` shows whether it has been initialized.
struct alignas(8) Barrier {
  int bytes;
  u8 arrivals, pending, parity, mark;

  void init(int count) { *this = {0, u8(count), u8(count), 0, kReady}; }

  void arrive_if(bool condition) { arrive_in_if(condition, cpu::rank()); }
  void arrive_expecting(int count) {
    bytes += count;
    arrive_if(true);
  }
  void arrive_after_copies();  // `TmaPipeline` names it, but the sm100 kernel never calls it

  void arrive_in_if(bool condition, int rank) {
    simulator::before_arrival();
    if (!condition) return;
    Barrier& twin = *reinterpret_cast<Barrier*>(cpu::blocks[rank].shared + (shared_address(this) & 0x3ffff));
    simulator::require(twin.mark == kReady && twin.pending > 0, "an arrival that a barrier does not expect");
    --twin.pending;
    twin.count_bytes(0);
  }

  // Records that `count` bytes have landed, and completes the phase if nothing else is due.
  void count_bytes(int count) {
    if ((bytes -= count) == 0 && pending == 0) {
      pending = arrivals;
      parity ^= 1;
    }
  }

  void wait(u32 phase_parity) {
    simulator::require(mark == kReady, "a wait on a barrier that is not initialised");
    cpu::sleep_while(parity, phase_parity);
    simulator::after_wait();
  }

 private:
  static constexpr u8 kReady = 0x5a;
};

}  // namespace jbs::sm90
