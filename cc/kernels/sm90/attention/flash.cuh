// Flash attention on Hopper, assembled from a scheduler, a loader, and the products for a type of operand.
//
// A block is consumer warpgroups of 64 queries each, and then the producer, which runs ahead into the next work. A
// consumer starts one tile's logits and the previous tile's values together, and does the softmax of the first while
// the second runs. Consumers may take turns at starting, so that one's MMAs fall in another's softmax.
#pragma once

#include "sm90/attention/config.cuh"

namespace jbs::attention {

template <Flash C, class Products, class Loader>
class FlashAttention {
  static constexpr int kEqualShare = 512 / (C.consumers + 1) / 8 * 8;
  static constexpr int kConsumerRegisters = kEqualShare + (kEqualShare - C.producer_registers) / C.consumers;

 public:
  using Shared = Rings<C, Products>;

  template <class Out>
  __forceinline__ static void run(const auto& scheduler, const Loader& loader, Out* out, float* log_sum_exp) {
    extern __shared__ __align__(1024) u8 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    if (threadIdx.x == 0) shared.init(Loader::kWarps), fence_barrier_init();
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
    } rings{{shared.queries, shared.query_barriers},
            {shared.keys, shared.key_barriers},
            {shared.values, shared.value_barriers}};
    loader.start();
    scheduler.template for_each<Products::kAlignsTiles>(
        [&](const Work& work) __attribute__((always_inline)) { loader.load(rings, scheduler.problem, work); });
  }

  struct Turns {
    int group;

    void wait() const {
      if constexpr (C.takes_turns) sync_threads(1 + group, 2 * kWarpgroupThreads);
    }
    void pass() const {
      if constexpr (C.takes_turns) arrive_at(1 + (group + 1) % C.consumers, 2 * kWarpgroupThreads);
    }
  };

  template <class Out>
  __forceinline__ static void consume(Shared& shared, const auto& scheduler, int group, Out* out, float* log_sum_exp) {
    typename Shared::Queries::Consumer queries{shared.queries, shared.query_barriers};
    typename Shared::Keys::Consumer keys{shared.keys, shared.key_barriers};
    typename Shared::Values::Consumer values{shared.values, shared.value_barriers};
    const auto& problem = scheduler.problem;
    const Turns turns{group};
    if (group == C.consumers - 1) turns.pass();

    scheduler.template for_each<Products::kAlignsTiles>([&](const Work& work) __attribute__((always_inline)) {
      const int query = work.first_query + 64 * group + first_row();
      const auto line = [&](int half) { return problem.line(work.sequence, query + 8 * half, work.head); };
      const decltype(line(0)) lines[] = {line(0), line(1)};
      Products products(queries.acquire(), group);
      products.start_logits(keys.acquire());
      wait_for_mma_groups<0>();
      products.finish_logits(keys);
      products.stage(lines, work.last_tile);
      products.cast();
      const auto* key_tile = work.tiles > 1 ? &keys.acquire() : nullptr;

#pragma unroll 1
      for (int left = work.tiles - 1, key = work.last_tile - C.keys; left > 0; --left, key -= C.keys) {
        const auto& value_tile = values.acquire();
        turns.wait();
        products.start_logits(*key_tile);
        products.start_values(value_tile);
        turns.pass();
        wait_for_mma_groups<1>();
        products.finish_logits(keys);
        products.stage(lines, key);
        // A branch that needs the softmax keeps ptxas from moving the next wait ahead of it.
        if (__all_sync(~0u, left > 1 && products.has_staged())) key_tile = &keys.acquire();
        wait_for_mma_groups<0>();
        products.finish_values(values);
        products.cast();
      }
      queries.release_current();
      products.start_values(values.acquire());
      wait_for_mma_groups<0>();
      products.finish_values(values);
      scheduler.write(work, query, products.softmax, out, log_sum_exp);
    });
  }
};

}  // namespace jbs::attention
