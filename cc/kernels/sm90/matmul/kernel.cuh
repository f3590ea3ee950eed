// This file is Hopper's matmul kernel, which computes `epilogue(x @ w + bias)`. Start here: it assembles a scheduler, a
// loader, a mainloop and an epilogue. common/matmul/config.cuh defines the terms.
//
// The kernel is warp-specialized. A CTA has its consumer warpgroups first, and then the producer:
// - The producer's first warp loads. It waits for empty pipeline stages, and so runs ahead of the consumers, even into
//   the next output tile, as far as there are stages.
// - Each consumer waits for full stages and multiplies. It then waits for the other partials where K is split, and runs
//   the epilogue.
// - In a ragged matmul the producer's second warp schedules. The loading warp and the consumers wait for the tiles that
//   it queues.
//
// Under PDL the kernel may start before the one that writes its activations has ended. Its consumers wait for that one
// at once, and then let the next kernel start. If it `starts_early`, its weights and groups are complete already, so
// the producer does not wait to fetch the first weights.
#pragma once

#include "common/epilogue/epilogue.cuh"
#include "sm90/matmul/scheduler.cuh"
#include "sm90/matmul/split_k_cluster.cuh"
#include "sm90/matmul/tma_reader.cuh"
#include "sm90/matmul/tma_writer.cuh"

namespace jbs::sm90 {

template <Config C, class Scheduler, class Loader, class Mainloop, class Epilogue>
struct Matmul {
  // Each thread starts with an equal share of the SM's registers. Where the accumulators need more, the consumers take
  // most of the producer's, which must then be a whole warpgroup.
  static constexpr int kEqualShare = 512 / (C.consumers() + 1) / 8 * 8;
  static constexpr bool kNeedsAll = C.looks_ahead || !C.swap_ab || C.holds_x_scales;
  static constexpr int kProducerRegisters = C.consumers() > 2 ? 32 : kNeedsAll ? 24 : 40;
  static constexpr int kConsumerRegisters = kEqualShare + (kEqualShare - kProducerRegisters) / C.consumers();
  static constexpr int kProducerWarps = C.moves_registers ? 4 : 1 + C.is_ragged();
  static constexpr int kThreads = C.consumers() * kWarpgroupThreads + kProducerWarps * 32;

  using Pipeline = typename Loader::Pipeline;

  struct Shared {
    typename Pipeline::Stages stages;
    u8 for_writers[larger(Epilogue::kSharedBytes, 16)];
    typename ClusterSplitK<C>::Inbox inbox;
    typename Pipeline::Barriers barriers;
    typename Scheduler::Queue queue;
  };

  // Returns the shared memory after `Shared`, which holds any resident activations.
  static void* spare_memory() { return memory() + sizeof(Shared); }

  // Runs the kernel. `fill_x` is given where the activations are resident (resident.cuh), and does the consumers' wait.
  __forceinline__ static void run(const Scheduler& scheduler, const Loader& loader, Epilogue epilogue,
                                  const Problem& problem, bool starts_early, auto... fill_x) {
    Shared& shared = *reinterpret_cast<Shared*>(memory());
    const int producer_warp = warp_index() - C.consumers() * 4;

    // Initialize the barriers, and prefetch what the first loads need.
    if (producer_warp == 0 && elect_one()) {
      loader.prefetch_maps();
      shared.barriers.init(C.consumers() * 4);
      shared.queue.init(C.consumers() * 4);
      shared.inbox.init();
      fence_barrier_init();
    }
    if constexpr (C.is_ragged()) {
      if (producer_warp == 1) {
        if (!starts_early) pdl_wait();
        scheduler.prefetch();
      }
    } else if constexpr (kSame<Scheduler, GridScheduler<C>>) {
      // More than a step would delay the first loads.
      if (warp_index() == 0 && elect_one()) {
        scheduler.for_each(shared.queue, problem, [&](const Work& work) { loader.prefetch_weights(problem, work, 1); });
      }
    }
    __syncthreads();
    // No CTA may send to another before that one's barriers exist. Each warp waits for this arrival as late as it can.
    if constexpr (C.split_k * C.cluster_blocks > 1) cluster_arrive();

    // Take a role.
    if (const int warpgroup = warpgroup_index(); warpgroup == C.consumers()) {
      if constexpr (C.moves_registers) shrink_registers<kProducerRegisters>();
      if (producer_warp == 0) {
        produce(shared, scheduler, loader, epilogue, problem, starts_early);
      } else if constexpr (C.is_ragged()) {
        if (producer_warp == 1) scheduler.fill(shared.queue, problem);
      } else if constexpr (C.cluster_blocks > 1) {
        cluster_wait();
      }
    } else {
      if constexpr (C.moves_registers) grow_registers<kConsumerRegisters>();
      (fill_x(), ...);
      pdl_wait();
      pdl_launch_dependents();
      consume(shared, scheduler, loader, epilogue, problem, warpgroup);
    }

    // No CTA may exit while another still arrives on its barriers.
    if constexpr (C.cluster_blocks > 1) {
      cluster_arrive();
      cluster_wait();
    }
  }

 private:
  static constexpr bool kIsResident = C.resident_rows > 0;
  static constexpr int kEarlySteps = C.block_m <= 32 ? 2 : 1;  // more would delay the activations
  // With few rows the first stages' weights go all the way to shared memory before the wait, and not only to L2.
  static constexpr bool kPreloads =
      C.block_m <= 64 && !C.is_ragged() && C.cluster_blocks == 1 && requires { &Loader::weight_copier; };

  // Returns the start of dynamic shared memory. The whole warp must call it. Without the shuffle, ptxas derives the
  // address from a slow special register in each step of the mainloop, which shows where steps are short.
  static u8* memory() {
    extern __shared__ __align__(1024) u8 bytes[];
    if constexpr (C.block_m > 64 || C.promotes) return bytes;
    return static_cast<u8*>(__cvta_shared_to_generic(uniform(shared_address(bytes))));
  }

  __forceinline__ static void produce(Shared& shared, const Scheduler& scheduler, const Loader& loader,
                                      Epilogue& epilogue, const Problem& problem, bool starts_early) {
    typename Pipeline::Producer pipeline{shared.stages, shared.barriers};
    if (elect_one()) epilogue.prefetch();
    bool waits = !(kIsResident && starts_early);
    scheduler.for_each(shared.queue, problem, [&](const Work& work) {
      // Before the first load, wait for the cluster's barriers and for the activations.
      if (waits) {
        if (kPreloads && starts_early) {
          preload_weights(pipeline, loader, problem, work);
        } else if ((starts_early || C.cluster_blocks > 1) && elect_one()) {
          loader.prefetch_weights(problem, work, kEarlySteps);
        }
        if constexpr (C.cluster_blocks > 1) cluster_wait();
        pdl_wait();
        waits = false;
      }
      loader.load(pipeline, problem, work);
      if constexpr (kIsResident && Epilogue::kStagedBytes > 0) pdl_wait();
      epilogue.load(pipeline, problem, work);
    });
  }

  __forceinline__ static void preload_weights(typename Pipeline::Producer& pipeline, const Loader& loader,
                                              const Problem& problem, const Work& work) {
    if constexpr (kPreloads) {
      const auto copy_weights = loader.weight_copier(problem, work);
      pipeline.preload(min(kEarlySteps, work.end_step - work.first_step), [&](int i, auto& stage, Barrier& barrier) {
        copy_weights(stage, work.first_step + i, barrier);
      });
    }
  }

  __forceinline__ static void consume(Shared& shared, const Scheduler& scheduler, const Loader& loader,
                                      Epilogue& epilogue, const Problem& problem, int warpgroup) {
    const int wg_n = warpgroup / C.warpgroups_k, wg_k = warpgroup % C.warpgroups_k;
    const int partial_index = wg_k * C.split_k + Split<C>::rank();
    typename Pipeline::Consumer pipeline{shared.stages, shared.barriers};
    epilogue.attach(shared.for_writers);
    if constexpr (C.cluster_blocks > 1) cluster_wait();

    scheduler.for_each(shared.queue, problem, [&](const Work& work) __attribute__((always_inline)) {
      const Subtile<C> subtile{problem, work, wg_n, partial_index};
      epilogue.open(subtile);

      Accumulator<C.block_m> acc[C.wg_n_tiles];
      Mainloop::multiply(loader, pipeline, acc, problem, work, wg_n, wg_k);

      if constexpr (C.split_k > 1) cluster_wait();
      epilogue.finish(pipeline, subtile, ClusterSplitK<C>::reduce(shared.inbox, acc, wg_n, partial_index));
    });
    epilogue.drain();
  }
};

}  // namespace jbs::sm90
