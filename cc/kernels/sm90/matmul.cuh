// epilogue(x @ w + bias) on Hopper, assembled from a scheduler, a loader, a mainloop, and an epilogue
// with its readers and writers.
//
// A block is some consumer warpgroups and then the producer, of which one warp works. It runs ahead of the
// consumers, into the next output tile, as far as the ring allows.
#pragma once

#include "sm90/epilogue.cuh"
#include "sm90/reduction.cuh"
#include "sm90/scheduler.cuh"

namespace jbs::sm90 {

template <Config C, class Scheduler, class Loader, class Mainloop, class Epilogue>
struct Matmul {
  // A thread starts with an equal share of the SM's registers. Where its sums need more, consumers take most
  // of the producer's, which must then be a whole warpgroup.
  static constexpr int kEqualShare = 512 / (C.consumers() + 1) / 8 * 8;
  static constexpr int kProducerRegisters = C.consumers() > 2 ? 32 : C.looks_ahead || C.transposes ? 24 : 40;
  static constexpr int kConsumerRegisters = kEqualShare + (kEqualShare - kProducerRegisters) / C.consumers();
  static constexpr int kThreads = C.consumers() * kWarpgroupThreads + (C.moves_registers ? kWarpgroupThreads : 32);

  using Ring = typename Loader::Ring;

  struct Shared {
    typename Ring::Stages stages;
    u8 for_writers[larger(Epilogue::kSharedBytes, 16)];
    typename Reduction<C>::Inbox inbox;
    typename Ring::Barriers barriers;
  };

  // If it `kFollows` a kernel that writes its activations, it starts before that one ends.
  template <bool kFollows>
  __forceinline__ static void run(const Loader& loader, Epilogue epilogue, const Problem& problem) {
    extern __shared__ __align__(1024) u8 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const bool is_producer_warp = warp_index() == C.consumers() * 4;

    if (is_producer_warp && elect_one()) {
      loader.x->prefetch();
      shared.barriers.init(C.consumers() * 4);
      shared.inbox.init();
      fence_barrier_init();
    }
    __syncthreads();
    // No block may send to another before that one's barriers exist. A split waits for that after the mainloop.
    if constexpr (C.split_k * C.cluster_blocks > 1) cluster_arrive();
    if constexpr (C.cluster_blocks > 1) cluster_wait();

    if (const int group = warpgroup_index(); group == C.consumers()) {
      if constexpr (C.moves_registers) shrink_registers<kProducerRegisters>();
      if (is_producer_warp) {
        typename Ring::Producer ring{shared.stages, shared.barriers};
        if (elect_one()) epilogue.prefetch();
        bool waits = kFollows;
        Scheduler::for_each(problem, [&](const Work& work) {
          if (waits && elect_one()) loader.prefetch_weights(problem, work);
          if (waits) wait_for_previous_kernel(), waits = false;
          loader.load(ring, problem, work);
          epilogue.load(ring, work);
        });
      }
    } else {
      if constexpr (C.moves_registers) grow_registers<kConsumerRegisters>();
      consume(shared, loader, epilogue, problem, group);
    }
    // Nor may a block leave while another still arrives on its barriers.
    if constexpr (C.cluster_blocks > 1) cluster_arrive(), cluster_wait();
  }

 private:
  __forceinline__ static void consume(Shared& shared, const Loader& loader, Epilogue& epilogue, const Problem& problem,
                                      int group) {
    const int channel_group = group / C.k_groups, k_group = group % C.k_groups;
    const int part = k_group * C.split_k + Scheduler::split_rank();
    typename Ring::Consumer ring{shared.stages, shared.barriers};
    epilogue.attach(shared.for_writers);

    Scheduler::for_each(problem, [&](const Work& work) {
      const Patch<C> patch{problem, work, channel_group, part};
      epilogue.open(patch);

      Accumulator<C.tokens> sums[C.group_tiles];
      Mainloop::multiply(loader, ring, sums, problem, work, channel_group, k_group);

      if constexpr (C.split_k > 1) cluster_wait();
      epilogue.finish(ring, patch, Reduction<C>::reduce(shared.inbox, sums, channel_group, part));
    });
    epilogue.drain();
  }
};

}  // namespace jbs::sm90
