// This is the flash attention kernel for Hopper. It is assembled from a scheduler, a loader (loaders.cuh) and a
// mainloop for the operands' type (mainloop.cuh).
//
// The kernel is persistent and warp-specialised. A CTA has consumer warpgroups of 64 queries each, and then one
// producer warpgroup, which runs ahead into the next work tile. A consumer issues one tile's Q times K together with
// the previous tile's P times V, and does the softmax of the first while the second runs.
//
// Who waits on whom:
// - The producer waits until every consumer warp has released a stage, and then refills it.
// - A consumer waits for a stage to be full. It releases keys or values once the MMAs that read them have finished, and
//   the queries after its last tile of keys.
// - With `ping_pong`, each consumer also waits until the one before it has issued its MMAs, so that one's MMAs run
//   during another's softmax.
#pragma once

#include "sm90/attention/config.cuh"

namespace jbs::attention {

template <FlashConfig C, class Mainloop, class Loader>
class FlashAttention {
  // An SM has 512 registers for each thread of a warpgroup. The consumers share those that the producer gives up.
  static constexpr int kEqualShare = 512 / (C.consumers + 1) / 8 * 8;
  static constexpr int kConsumerRegisters = kEqualShare + (kEqualShare - C.producer_registers) / C.consumers;

 public:
  using Shared = Pipelines<C, Mainloop>;

  template <class Out>
  __forceinline__ static void run(const auto& scheduler, const Loader& loader, Out* out, float* log_sum_exp) {
    extern __shared__ __align__(1024) u8 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    if (!scheduler.start()) return;
    if (threadIdx.x == 0) {
      shared.init(Loader::kWarps);
      shared.work.barriers.init(4 * C.consumers + Loader::kWarps);
      fence_barrier_init();
    }
    __syncthreads();

    if (const int group = warpgroup_index(); group == C.consumers) {
      shrink_registers<C.producer_registers>();
      if (warp_index() % 4 < Loader::kWarps) produce(shared, scheduler, loader);
    } else {
      grow_registers<kConsumerRegisters>();
      consume(shared, scheduler, group, out, log_sum_exp);
    }
  }

 private:
  __forceinline__ static void produce(Shared& shared, const auto& scheduler, const Loader& loader) {
    struct {
      typename Shared::Queries::Producer queries;
      typename Shared::Keys::Producer keys;
      typename Shared::Values::Producer values;
    } pipelines{{shared.queries, shared.query_barriers},
                {shared.keys, shared.key_barriers},
                {shared.values, shared.value_barriers}};
    loader.start();
    shared.work.template for_each<Loader::kAlignsTiles>(
        scheduler, warp_index() % 4 == 0,
        [&](const WorkTile& work) __attribute__((always_inline)) { loader.load(pipelines, scheduler.problem, work); });
  }

  // `PingPong` makes the consumers issue their MMAs in rotation. Each waits on a named barrier of its own, at which the
  // consumer before it arrives.
  struct PingPong {
    int group;

    void wait() const {
      if constexpr (C.ping_pong) sync_threads(kPingPongBarriers + group, 2 * kWarpgroupThreads);
    }
    void pass() const {
      if constexpr (C.ping_pong) arrive_at(kPingPongBarriers + (group + 1) % C.consumers, 2 * kWarpgroupThreads);
    }
  };

  template <class Out>
  __forceinline__ static void consume(Shared& shared, const auto& scheduler, int group, Out* out, float* log_sum_exp) {
    typename Shared::Queries::Consumer queries{shared.queries, shared.query_barriers};
    typename Shared::Keys::Consumer keys{shared.keys, shared.key_barriers};
    typename Shared::Values::Consumer values{shared.values, shared.value_barriers};
    const auto& problem = scheduler.problem;
    const PingPong ping_pong{group};
    if (group == C.consumers - 1) ping_pong.pass();  // so that consumer 0 starts

    const auto attend = [&](const WorkTile& work) __attribute__((always_inline)) {
      const int query = work.first_query + 64 * group + fragment_row();
      const auto row = [&](int half) { return problem.query_row(work.sequence, query + 8 * half, work.head); };
      const decltype(row(0)) rows[] = {row(0), row(1)};

      // Prologue: compute the probabilities of the last tile of keys, with nothing to overlap.
      Mainloop mainloop(queries.acquire(), group);
      mainloop.start_logits(keys.acquire());
      wait_for_mma_groups<0>();
      mainloop.finish_logits(keys);
      mainloop.exponentiate(rows, work.last_tile);
      mainloop.cast();
      const auto* key_tile = work.tiles > 1 ? &keys.acquire() : nullptr;

#pragma unroll 1
      for (int tiles_left = work.tiles - 1, key = work.last_tile - C.keys; tiles_left > 0;
           --tiles_left, key -= C.keys) {
        // Wait for the stage, and issue this tile's Q times K and the previous tile's P times V.
        const auto& value_tile = values.acquire();
        ping_pong.wait();
        mainloop.start_logits(*key_tile);
        mainloop.start_values(value_tile);
        ping_pong.pass();

        // Once Q times K is done, release the keys, and do the softmax while P times V runs.
        wait_for_mma_groups<1>();
        mainloop.finish_logits(keys);
        mainloop.exponentiate(rows, key);

        // Wait for the next keys. The branch depends on the softmax, so ptxas cannot move the next wait above that.
        if (__all_sync(~0u, tiles_left > 1 && mainloop.has_exponentiated())) key_tile = &keys.acquire();

        // Once P times V is done, release the values, and make this tile's probabilities the next operand.
        wait_for_mma_groups<0>();
        mainloop.finish_values(values);
        mainloop.cast();
      }

      // Drain: release the queries, and add the final tile's values.
      queries.release_current();
      mainloop.start_values(values.acquire());
      wait_for_mma_groups<0>();
      mainloop.finish_values(values);

      // Epilogue: normalise and store.
      scheduler.write(work, query, mainloop.softmax, out, log_sum_exp);
    };
    shared.work.template for_each<Loader::kAlignsTiles>(scheduler, false, attend);
  }
};

}  // namespace jbs::attention
