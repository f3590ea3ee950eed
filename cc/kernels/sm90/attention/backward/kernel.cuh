// This is the backward kernel of attention for Hopper. common/attention/backward/config.cuh defines its terms.
//
// The kernel is persistent and warp-specialised. A CTA has two consumer warpgroups, and a third warpgroup in which one
// warp is the producer and two are dQ's writers.
//
// Who waits on whom:
// - The producer tells the others each tile of keys, and refills a stage once every consumer warp has released it.
// - Before its strips of dQ, a consumer waits for the other's dS. There are two buffers of dS, and two sets of barriers
//   for them, so one consumer may run most of a step ahead, and do its softmax during the other's MMAs.
// - A consumer waits for a free stage of dQ, and that stage's writer waits for both consumers to fill it.
// - A writer waits for the CTA with the previous tile of keys to have added to the same tile of dQ (scheduler.cuh).
#pragma once

#include "common/attention/backward/non_finite.cuh"
#include "common/attention/backward/scheduler.cuh"
#include "common/ptx/ordered_sum.cuh"
#include "sm90/attention/backward/mainloop.cuh"

namespace jbs::attention {

// `BackwardInputs` has what the producer loads. The maps' axes are channels, heads, tokens and sequences.
template <BackwardConfig C>
struct BackwardInputs {
  const TensorMap &queries, &keys, &values, &cotangents;
  const QueryStatistics<C.queries>* statistics;  // [sequences, heads, query tiles]
};

template <BackwardConfig C, Features F, class T>
class AttentionBackward {
  static constexpr int kProducerRegisters = 24, kConsumerRegisters = 240;
  using Mainloop = BackwardMainloop<C, F, T>;
  static constexpr int kRounds = DqSums<C, F>::kRounds;

 public:
  using Shared = BackwardShared<C, F>;

  template <class Out>
  __forceinline__ static void run(const auto& scheduler, const BackwardInputs<C>& inputs, const DqSums<C, F>& dq,
                                  Out* dk, Out* dv) {
    extern __shared__ __align__(1024) u8 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    if (threadIdx.x == 0) {
      shared.init();
      fence_barrier_init();
    }
    __syncthreads();
    pdl_launch_dependents();

    if (const int group = warpgroup_index(); group == kConsumers) {
      shrink_registers<kProducerRegisters>();
      if (const int warp = warp_index() % 4; warp < kDqWriters) {
        write_dq(shared, scheduler, dq, warp);
      } else if (warp == kDqWriters) {
        produce(shared, scheduler, inputs);
      }
    } else {
      grow_registers<kConsumerRegisters>();
      consume(shared, scheduler, group, dk, dv);
    }
  }

 private:
  __forceinline__ static void produce(Shared& shared, const auto& scheduler, const BackwardInputs<C>& inputs) {
    typename Shared::Work::Producer announcements{shared.work, shared.work_barriers};
    typename Shared::Keys::Producer keys{shared.keys, shared.key_barriers};
    typename Shared::Queries::Producer queries{shared.queries, shared.query_barriers};
    const auto load = [](auto& tile, const TensorMap& map, int head, int token, int sequence, Barrier& barrier) {
      static_for<F.head_size / 64>(
          [&](int i) { map.load(&tile.atoms[i], int4{64 * i, head, token, sequence}, barrier); });
    };

    while (true) {
      const KeyTile work = scheduler.take();
      announcements.put(threadIdx.x % 32 == 0, work);
      if (!scheduler.is_work(work)) return;
      bool has_keys = false;
      scheduler.for_each_step(work, [&](Step step) __attribute__((always_inline)) {
        constexpr int kStatisticsBytes = sizeof(*inputs.statistics);
        queries.produce(
            2 * sizeof(SmemTile<C.queries, F.head_size>) + kStatisticsBytes, [&](auto& stage, Barrier& full) {
              load(stage.queries, inputs.queries, step.head, step.query_tile * C.queries, work.sequence, full);
              load(stage.cotangents, inputs.cotangents, step.head, step.query_tile * C.queries, work.sequence, full);
              load_bytes<1>(&stage.statistics, &inputs.statistics[scheduler.query_tile_index(work, step)],
                            kStatisticsBytes, full, CachePolicy::choose(false));
            });
        // The keys come after the first queries, since their one stage is the last to come free.
        if (has_keys) return;
        has_keys = true;
        const int page = u32(work.sequence) % scheduler.problem.sizes.pages;
        keys.produce(sizeof(shared.keys), [&](auto& stage, Barrier& full) {
          load(stage.keys, inputs.keys, scheduler.kv_head(work), work.index * C.keys, page, full);
          load(stage.values, inputs.values, scheduler.kv_head(work), work.index * C.keys, page, full);
        });
      });
    }
  }

  // Calls `visit` with each tile of keys that the producer takes.
  __forceinline__ static void for_each_key_tile(Shared& shared, const auto& scheduler, auto visit) {
    typename Shared::Work::Consumer announcements{shared.work, shared.work_barriers};
    while (true) {
      const KeyTile work = uniform(announcements.acquire());
      announcements.release_current();
      if (!scheduler.is_work(work)) return;
      visit(work);
      __syncwarp();  // without this, ptxas takes the loop to diverge, and uses no uniform registers in it
    }
  }

  __forceinline__ static void write_dq(Shared& shared, const auto& scheduler, const DqSums<C, F>& dq, int writer) {
    typename Shared::Dq::Consumer partials{shared.dq, shared.dq_barriers};
    for_each_key_tile(shared, scheduler, [&](const KeyTile& work) __attribute__((always_inline)) {
      scheduler.for_each_step(work, [&](Step step) __attribute__((always_inline)) {
        static_for<kRounds>([&](int round) __attribute__((always_inline)) {
          if ((partials.cursor.stage + 1) % kDqWriters != writer) return partials.cursor.advance();
          add_partial(partials, dq, work, step, scheduler.query_tile_index(work, step) * kRounds + round);
        });
      });
    });
  }

  // Adds the next partial of a pipeline to sum number `index`, after those of all earlier tiles of keys.
  __forceinline__ static void add_partial(auto& partials, const DqSums<C, F>& dq, const KeyTile& work, Step step,
                                          u32 index) {
    const bool is_leader = threadIdx.x % 32 == 0, is_first = work.is_first_at(step.query_tile);
    if (is_leader && !is_first) acquire_for_bulk_stores(dq.semaphores[index], work.index);
    __syncwarp();
    const auto& partial = partials.acquire();
    if (is_leader) {
      store_or_add_floats(!is_first, &dq.sums[index], &partial, sizeof(partial));
      wait_for_store_reads<0>();
    }
    partials.release_current();
    if (is_leader) release_after_bulk_stores(dq.semaphores[index], work.index + 1);
  }

  template <class Out>
  __forceinline__ static void consume(Shared& shared, const auto& scheduler, int consumer, Out* dk, Out* dv) {
    typename Shared::Keys::Consumer keys{shared.keys, shared.key_barriers};
    typename Shared::Queries::Consumer queries{shared.queries, shared.query_barriers};
    typename Shared::Dq::Producer partials{shared.dq, shared.dq_barriers};
    const auto& problem = scheduler.problem;
    const Sizes& sizes = problem.sizes;
    int buffer = 0;

    for_each_key_tile(shared, scheduler, [&](const KeyTile& work) __attribute__((always_inline)) {
      // Prologue: find which queries see this thread's keys, and wait for the keys.
      Mainloop mainloop(shared.keys.payloads[0], consumer);
      const auto& sums = mainloop.sums;
      const KeyRow rows[] = {scheduler.key_row(work, sums.key(0)), scheduler.key_row(work, sums.key(1))};
      if (!work.is_empty()) {
        keys.acquire();
        clean_keys<T>(shared.keys.payloads[0]);
        finish_cleaning();
      }

      scheduler.for_each_step(work, [&](Step step) __attribute__((always_inline)) {
        // Issue S and dP, and compute P while dP runs.
        typename Mainloop::Softmax softmax;
        softmax.load_segments(problem, work.sequence, step.query_tile * C.queries);
        const auto& stage = queries.acquire();
        mainloop.start_scores(softmax, stage);
        if (may_be_non_finite(stage.statistics)) {  // the MMAs may read either value, since P will be NaN or zero
          clean_queries<T>(shared.queries.payloads[queries.cursor.stage]);
          finish_cleaning();
        }
        wait_for_mma_groups<F.has_soft_cap ? 0 : 1>();
        pin(softmax.scores);
        if constexpr (F.has_soft_cap) pin(softmax.gradients);
        softmax.exponentiate(sizes, stage.statistics);
        softmax.mask(problem, rows, work.sequence, step.head, step.query_tile * C.queries);
        pin(softmax.scores);

        // Issue dV. While that runs, compute dS, and give it to the other consumer.
        softmax.cast_p();
        mainloop.start_dv(softmax, stage);
        wait_for_mma_groups<C.has_kv_gradients>();
        pin(softmax.gradients);
        softmax.differentiate(stage.statistics);
        mainloop.store_ds(softmax, shared.ds[buffer]);
        if (softmax.needs_mask_ds()) {  // before the first stores, a branch would keep them from overlapping dS
          softmax.mask_ds();
          mainloop.store_ds(softmax, shared.ds[buffer]);
        }
        fence_async_proxy();
        arrive_at(kDsBarriers + kConsumers * buffer + consumer, kConsumerThreads);

        // Issue dK, and once the other consumer's dS is there too, dQ, whose strips go to the writers.
        Accumulator<64> dq;
        const auto start_dq = [&](int round) __attribute__((always_inline)) {
          if (round == 0) sync_threads(kDsBarriers + kConsumers * buffer + 1 - consumer, kConsumerThreads);
          mainloop.start_dq(dq, shared.ds[buffer], round);
        };
        const auto finish_dq = [&]() __attribute__((always_inline)) {
          pin(dq);
          partials.write([&](auto& partial) { partial.strips[threadIdx.x / 32].store(dq); });
        };
        if constexpr (Shared::kQueryStages > 1) {  // dQ goes first, and is stored while dK runs
          static_assert(kRounds == 1);
          start_dq(0);
          mainloop.start_dk(softmax, stage);
          wait_for_mma_groups<C.has_kv_gradients>();
          finish_dq();
          wait_for_mma_groups<0>();
          mainloop.finish_dk_and_dv(softmax, queries);
        } else {  // dK goes first, so that the only stage is refilled while dQ runs
          mainloop.start_dk(softmax, stage);
          start_dq(0);
          wait_for_mma_groups<1>();
          mainloop.finish_dk_and_dv(softmax, queries);
          static_for<kRounds>([&](int round) __attribute__((always_inline)) {
            if (round > 0) start_dq(round);
            wait_for_mma_groups<0>();
            finish_dq();
          });
        }
        buffer ^= 1;
      });
      keys.release_current(!work.is_empty());
      sums.store(sizes, work, dk, dv);
    });
  }

  // Waits until both consumers' MMAs can read what either has cleaned.
  __forceinline__ static void finish_cleaning() {
    fence_async_proxy();
    sync_threads(kCleanKeysBarrier, kConsumerThreads);
  }
};

}  // namespace jbs::attention
