// epilogue(x @ w + bias) on a B200's block-scaled tensor cores.
//
// A block is eight epilogue warps, a loading warp and a multiplying warp. The loader runs ahead of the MMAs as far as
// the ring of stages allows, and the MMAs ahead of the epilogue as far as the ring of accumulators does.
//
// Two blocks may share each MMA. Each then loads its own channels and half of the tokens, and finishes its own
// channels. The leader's `full` barriers wait for both blocks' stages, and its commits reach both blocks.
#pragma once

#include "sm100/matmul/accumulators.cuh"
#include "sm100/matmul/epilogue.cuh"
#include "sm100/matmul/mainloop.cuh"

namespace jbs::sm100 {

// `kSharedBytes` is what the launch provides.
template <Config C, int kSharedBytes>
class Matmul {
  static_assert(C.tokens % kSlice.tokens == 0 && C.tokens <= 256 && C.blocks() <= 2 && C.k_groups == 1);

 public:
  template <class Ending>
  __forceinline__ static void run(const auto& scheduler, const Loader<C>& loader, Ending ending) {
    auto& shared = in_shared_memory<Shared<Ending>>();
    const int warp = warp_index();
    allow_next_kernel();

    if (warp == kLoadingWarp && sm90::elect_one()) {
      loader.prefetch();
      shared.stage_barriers.init(1, Blocks::is_leader() ? C.blocks() : 1);
      shared.sum_barriers.init(kEpilogueWarps);
      sm90::fence_barrier_init();
    }
    if constexpr (C.blocks() > 1) Blocks::sync();
    if (warp == kMultiplyingWarp) TensorMemory<C>::allocate(shared.tensor_memory);
    sync_around_tensor_memory();
    const TensorMemory<C> memory(shared.tensor_memory);
    wait_for_previous_kernel();

    if (warp == kLoadingWarp) {
      load(shared, scheduler, loader);
    } else if (warp == kMultiplyingWarp) {
      multiply(shared, scheduler, memory);
    } else {
      finish(shared, scheduler, memory, ending);
    }

    sync_around_tensor_memory();
    if (warp == kMultiplyingWarp) memory.deallocate();
  }

  // After a kernel whose ending was `Partials`. It has only the epilogue warps, and a block for each slice.
  template <class Ending>
  __forceinline__ static void join(const auto& scheduler, const Partials<C>& partials, Ending ending) {
    const u32 slices = Partials<C>::kSlices, of_tiles = blockIdx.x / slices;
    const Job job = scheduler.job(of_tiles / C.blocks(), 0, of_tiles % C.blocks());
    const Work slice = job.slice(blockIdx.x % slices * kSlice.tokens);
    const Patch<kSlice> patch{scheduler.problem, slice, 0, warpgroup_index()};
    wait_for_previous_kernel();
    if (slice.token >= slice.end_token) return;
    if constexpr (Ending::kSharedBytes > 0) ending.attach(in_shared_memory<u8[Ending::kSharedBytes]>());
    ending.open(patch);
    ending.finish(job, patch, partials.add(job, patch, scheduler.counts.splits));
  }

 private:
  static constexpr int kLoadingWarp = kEpilogueWarps, kMultiplyingWarp = kLoadingWarp + 1;

  using Blocks = Cluster<C.blocks()>;
  using Ring = typename Loader<C>::Ring;

  template <class Ending>
  struct Shared {
    typename Ring::Stages stages;
    u8 for_writers[larger(Ending::kSharedBytes, 16)];
    typename Ring::Barriers stage_barriers;
    typename Accumulators<C>::Barriers sum_barriers;
    u32 tensor_memory;
  };

  template <class T>
  static T& in_shared_memory() {
    static_assert(sizeof(T) == kSharedBytes);
    extern __shared__ __align__(1024) u8 memory[];
    return *reinterpret_cast<T*>(memory);
  }

  static void sync_around_tensor_memory() {
    __syncwarp();
    fence_before_sync();
    Blocks::sync();
    fence_after_sync();
  }

  __forceinline__ static void load(auto& shared, const auto& scheduler, const Loader<C>& loader) {
    typename Ring::Producer ring{shared.stages, shared.stage_barriers};
    scheduler.for_each([&](const Job& job) { loader.load(ring, scheduler.problem, job); });
    wait_until_empty<C.stages>(ring);
  }

  __forceinline__ static void multiply(auto& shared, const auto& scheduler, TensorMemory<C> memory) {
    typename Ring::Consumer ring{shared.stages, shared.stage_barriers};
    if (!Blocks::is_leader()) return scheduler.for_each([&](const Job& job) { Mainloop<C>::relay(ring, job); });

    typename Accumulators<C>::Producer accumulators{memory, shared.sum_barriers};
    scheduler.for_each([&](const Job& job) {
      if (job.has_steps()) accumulators.produce([&](SumTile sums) { Mainloop<C>::multiply(ring, memory, sums, job); });
    });
    wait_until_empty<C.accumulators>(accumulators);
  }

  // A job with no steps has sums of zero, and takes no accumulator.
  __forceinline__ static void finish(auto& shared, const auto& scheduler, TensorMemory<C> memory, auto& ending) {
    typename Accumulators<C>::Consumer accumulators{memory, shared.sum_barriers};
    const int part = warpgroup_index();
    ending.attach(shared.for_writers);
    scheduler.for_each([&](const Job& job) __attribute__((always_inline)) {
      ending.open({scheduler.problem, job, 0, part});
      const SumTile sums = job.has_steps() ? accumulators.acquire() : SumTile{};
#pragma unroll 1
      for (int offset = 0; offset < job.tokens(); offset += kSlice.tokens) {
        const Work slice = job.slice(offset);
        const Totals<kSlice> totals = job.has_steps() ? sums.read(offset, part) : Totals<kSlice>{};
        if (job.has_steps() && offset + kSlice.tokens >= job.tokens()) accumulators.release();
        ending.finish(job, {scheduler.problem, slice, 0, part}, totals);
      }
    });
  }
};

}  // namespace jbs::sm100
