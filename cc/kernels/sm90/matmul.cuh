// epilogue(x @ w + bias) on Hopper, assembled from a scheduler, a pipeline, a mainloop, and an epilogue
// with its readers and writers.
//
// A block is some consumer warpgroups and then the producer, of which one thread works. It runs ahead of the
// consumers, into the next output tile, as far as the ring allows.
#pragma once

#include "sm90/epilogue.cuh"
#include "sm90/mainloop.cuh"
#include "sm90/reduction.cuh"
#include "sm90/scheduler.cuh"

namespace jbs::sm90 {

template <Config C, class Scheduler, class Mainloop, class Epilogue>
struct Matmul {
  // A thread starts with an equal share of the SM's registers. Where its sums need more, consumers take most
  // of the producer's, which must then be a whole warpgroup.
  static constexpr bool kMovesRegisters = C.group_tiles * C.tokens > 128;
  static constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;
  static_assert(!kMovesRegisters || C.consumers() == 2);
  static constexpr int kThreads = C.consumers() * kWarpgroupThreads + (kMovesRegisters ? kWarpgroupThreads : 32);

  using Ring = typename Mainloop::Ring;

  struct Shared {
    typename Ring::Stages stages;
    u8 for_writers[larger(Epilogue::kSharedBytes, 16)];
    typename Reduction<C>::Inbox inbox;
    typename Ring::Barriers barriers;
  };

  __forceinline__ static void run(const TensorMap& x, const typename Mainloop::Tile* tiles, Epilogue epilogue,
                                  const Problem& problem) {
    extern __shared__ __align__(1024) u8 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const bool is_producer_warp = warp_index() == C.consumers() * 4;

    if (is_producer_warp && elect_one()) {
      x.prefetch();
      shared.barriers.init(C.consumers() * 4);
      shared.inbox.init();
      fence_barrier_init();
    }
    __syncthreads();
    // No block may send to another before that one's barriers exist. The matching wait is after the mainloop.
    if constexpr (C.split_k > 1) cluster_arrive();

    if (const int group = warpgroup_index(); group == C.consumers()) {
      if constexpr (kMovesRegisters) shrink_registers<kProducerRegisters>();
      if (is_producer_warp && elect_one()) {
        typename Ring::Producer ring{shared.stages, shared.barriers};
        epilogue.prefetch();
        Scheduler::for_each(problem, [&](const Work& work) {
          Mainloop::load(ring, x, tiles, problem, work);
          epilogue.load(ring, work);
        });
      }
    } else {
      if constexpr (kMovesRegisters) grow_registers<kConsumerRegisters>();
      consume(shared, epilogue, problem, group);
    }
  }

 private:
  __forceinline__ static void consume(Shared& shared, Epilogue& epilogue, const Problem& problem, int group) {
    const int channel_group = group / C.k_groups, k_group = group % C.k_groups;
    const int part = k_group * C.split_k + Scheduler::split_rank();
    typename Ring::Consumer ring{shared.stages, shared.barriers};
    epilogue.attach(shared.for_writers);

    Scheduler::for_each(problem, [&](const Work& work) {
      const Patch<C> patch{problem, work, channel_group, part};
      epilogue.open(patch);

      Accumulator<C.tokens> sums[C.group_tiles];
      Mainloop::multiply(ring, sums, work, channel_group, k_group);

      if constexpr (C.split_k > 1) cluster_wait();
      epilogue.finish(ring, patch, Reduction<C>::reduce(shared.inbox, sums, channel_group, part));
    });
    epilogue.drain();
  }
};

}  // namespace jbs::sm90
