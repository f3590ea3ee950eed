// This is the backward kernel of attention for any GPU from Ampere on. common/attention/backward/config.cuh defines its
// terms. A CTA takes one tile of keys, and all its warps both load and multiply.
//
// Who waits on whom:
// - A step's first `__syncthreads` says that dS is complete, and that the next queries may load, during dQ.
// - The second says that those have arrived, and that all warps have added their dQ.
// - Before the first, one thread waits for the CTA with the previous tile of keys to have added to the same tile of dQ
//   (scheduler.cuh). After the second, one passes that tile on.
#pragma once

#include "common/attention/backward/non_finite.cuh"
#include "common/attention/backward/scheduler.cuh"
#include "sm80/attention/backward/mainloop.cuh"

namespace jbs::attention {

// `BackwardInputs` has what the kernel loads. The first four are [sequences, tokens, heads, channels].
template <BackwardConfig C, class T>
struct BackwardInputs {
  const T *queries, *keys, *values, *cotangents;
  const QueryStatistics<C.queries>* statistics;  // [sequences, heads, query tiles]
};

template <BackwardConfig C, Features F, class T>
class AttentionBackward {
  using Mainloop = BackwardMainloop<C, F, T>;
  using Inputs = BackwardInputs<C, T>;
  // Each of these threads stalls its warp for a trip to L2. They are in different warps, so that the stalls overlap.
  static constexpr int kReleasingThread = 0, kAcquiringThread = 32;

 public:
  using Shared = BackwardShared<C, F>;

  template <class Out>
  __forceinline__ static void run(const auto& scheduler, const Inputs& inputs, const DqSums<C, F>& dq, Out* dk,
                                  Out* dv) {
    extern __shared__ __align__(1024) u8 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    if (threadIdx.x < 32) {
      const KeyTile taken = scheduler.take();
      if (threadIdx.x == 0) shared.work = taken;
    }
    __syncthreads();

    const KeyTile work = uniform(shared.work);
    Mainloop mainloop(shared);
    if (!work.is_empty()) take_steps(shared, scheduler, work, inputs, dq, mainloop);
    mainloop.sums.store(scheduler.problem.sizes, work, dk, dv);
  }

 private:
  __forceinline__ static void take_steps(Shared& shared, const auto& scheduler, const KeyTile& work,
                                         const Inputs& inputs, const DqSums<C, F>& dq, Mainloop& mainloop) {
    const auto& problem = scheduler.problem;
    const auto& statistics = shared.step.statistics;
    const auto& sums = mainloop.sums;

    // Prologue: load the keys, the values and the first queries, and find which queries see this thread's keys.
    start_keys(shared, scheduler, work, inputs);
    start_queries(shared, scheduler, work, inputs, scheduler.step(work, scheduler.highest_step(work)));
    const KeyRow rows[] = {scheduler.key_row(work, sums.key(0)), scheduler.key_row(work, sums.key(1))};
    finish_copies();
    clean_keys<T>(shared.held);
    __syncthreads();

#pragma unroll 1
    for (int number = scheduler.highest_step(work); number >= scheduler.lowest_step(work); --number) {
      const Step step = scheduler.step(work, number);
      typename Mainloop::Softmax softmax;
      softmax.load_segments(problem, work.sequence, step.query_tile * C.queries);
      if (may_be_non_finite(statistics)) {
        clean_queries<T>(shared.step);
        __syncthreads();
      }

      // Compute P and dV. Only a soft cap needs dP so soon.
      mainloop.multiply_keys(softmax);
      if constexpr (F.has_soft_cap) mainloop.multiply_values(softmax);
      softmax.exponentiate(problem.sizes, statistics);
      softmax.mask(problem, rows, work.sequence, step.head, step.query_tile * C.queries);
      softmax.cast_p();
      mainloop.add_dv(softmax);

      // Compute dS and dK.
      if constexpr (!F.has_soft_cap) mainloop.multiply_values(softmax);
      softmax.differentiate(statistics);
      if (softmax.is_masked) softmax.mask_ds();
      mainloop.store_ds(softmax);
      mainloop.add_dk(softmax);

      // Add dQ in its turn, while the next queries load.
      const u32 index = scheduler.query_tile_index(work, step);
      const bool is_first = work.is_first_at(step.query_tile);
      if (threadIdx.x == kAcquiringThread && !is_first) dq.semaphores[index].acquire(work.index);
      __syncthreads();
      if (number > scheduler.lowest_step(work)) {
        start_queries(shared, scheduler, work, inputs, scheduler.step(work, number - 1));
      }
      mainloop.add_dq(dq.sums[index], is_first);
      finish_copies();
      if (threadIdx.x == kReleasingThread) dq.semaphores[index].release(work.index + 1);
      __syncwarp();
    }
  }

  __forceinline__ static void start_keys(Shared& shared, const auto& scheduler, const KeyTile& work,
                                         const Inputs& inputs) {
    const Sizes& sizes = scheduler.problem.sizes;
    const int first = work.index * C.keys;
    const u32 row = (u32(work.sequence) % sizes.pages * sizes.keys + first) * F.kv_heads + scheduler.kv_head(work);
    start_tile<F.kv_heads>(shared.held.keys, inputs.keys, row, sizes.keys - first);
    start_tile<F.kv_heads>(shared.held.values, inputs.values, row, sizes.keys - first);
  }

  __forceinline__ static void start_queries(Shared& shared, const auto& scheduler, const KeyTile& work,
                                            const Inputs& inputs, Step step) {
    const Sizes& sizes = scheduler.problem.sizes;
    const int first = step.query_tile * C.queries;
    const u32 row = (u32(work.sequence) * sizes.queries + first) * F.heads + step.head;
    start_tile<F.heads>(shared.step.queries, inputs.queries, row, sizes.queries - first);
    start_tile<F.heads>(shared.step.cotangents, inputs.cotangents, row, sizes.queries - first);
    const auto* statistics = reinterpret_cast<const uint4*>(&inputs.statistics[scheduler.query_tile_index(work, step)]);
    copy_vector_if(threadIdx.x < sizeof(*inputs.statistics) / 16,
                   reinterpret_cast<uint4*>(&shared.step.statistics) + threadIdx.x, statistics + threadIdx.x);
  }

  // Starts copying one head of consecutive tokens, from `first_row` on. Zeros follow the first `tokens` of them.
  template <int kHeads, int kRows>
  __forceinline__ static void start_tile(SmemTile<kRows, F.head_size>& tile, const T* from, u32 first_row, int tokens) {
    constexpr int kPassRows = kConsumerThreads / 8;  // eight lanes take a row, one swizzle atom at a time
    const int row = threadIdx.x / 8;
    const SmemAddress to = tile.atoms[0].vector_at(row, threadIdx.x % 8);
    from += (first_row + u64(row) * kHeads) * F.head_size + threadIdx.x % 8 * 8;
    static_for<ceil_div(kRows, kPassRows)>([&](int pass) {
      static_for<F.head_size / 64>([&](int atom) {
        copy_vector_if(
            kRows >= kPassRows || row < kRows, to + atom * sizeof(tile.atoms[0]) + pass * kPassRows * kSwizzleBytes,
            from + u64(pass) * kPassRows * kHeads * F.head_size + 64 * atom, pass * kPassRows + row < tokens);
      });
    });
  }

  __forceinline__ static void finish_copies() {
    commit_copy_group();
    wait_for_copy_groups<0>();
    __syncthreads();
  }
};

}  // namespace jbs::attention
