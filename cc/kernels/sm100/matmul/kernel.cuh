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
  static_assert(C.block_m % kEpilogueTile.block_m == 0 && C.block_m <= 256 && C.blocks() <= 2 && C.warpgroups_k == 1);

 public:
  template <class Epilogue>
  __forceinline__ static void run(const auto& scheduler, const Loader<C>& loader, Epilogue epilogue) {
    auto& shared = in_shared_memory<Shared<Epilogue>>();
    const int warp = warp_index();
    pdl_launch_dependents();

    if (warp == kLoadingWarp && sm90::elect_one()) {
      loader.prefetch();
      shared.stage_barriers.init(1, Blocks::is_leader() ? C.blocks() : 1);
      shared.acc_barriers.init(kEpilogueWarps);
      sm90::fence_barrier_init();
    }
    if constexpr (C.blocks() > 1) Blocks::sync();
    if (warp == kMultiplyingWarp) TensorMemory<C>::allocate(shared.tensor_memory);
    sync_around_tensor_memory();
    const TensorMemory<C> memory(shared.tensor_memory);
    pdl_wait();

    if (warp == kLoadingWarp) {
      load(shared, scheduler, loader);
    } else if (warp == kMultiplyingWarp) {
      multiply(shared, scheduler, memory);
    } else {
      finish(shared, scheduler, memory, epilogue);
    }

    sync_around_tensor_memory();
    if (warp == kMultiplyingWarp) memory.deallocate();
  }

  // After a kernel whose ending was `SplitKEpilogue`. It has only the epilogue warps, and a block for each slice.
  template <class Epilogue>
  __forceinline__ static void reduce_splits(const auto& scheduler, const SplitKEpilogue<C>& partials,
                                            Epilogue epilogue) {
    const u32 subtiles = SplitKEpilogue<C>::kSubtiles, cta_tile = blockIdx.x / subtiles;
    const Job job = scheduler.job(cta_tile / C.blocks(), 0, cta_tile % C.blocks());
    const Work work = job.rows_from(blockIdx.x % subtiles * kEpilogueTile.block_m);
    const Subtile<kEpilogueTile> subtile{scheduler.problem, work, 0, warpgroup_index()};
    pdl_wait();
    if (work.first_m >= work.end_m) return;
    if constexpr (Epilogue::kSharedBytes > 0) epilogue.attach(in_shared_memory<u8[Epilogue::kSharedBytes]>());
    epilogue.open(subtile);
    epilogue.finish(job, subtile, partials.add(job, subtile, scheduler.counts.splits));
  }

 private:
  static constexpr int kLoadingWarp = kEpilogueWarps, kMultiplyingWarp = kLoadingWarp + 1;

  using Blocks = Cluster<C.blocks()>;
  using Pipeline = typename Loader<C>::Pipeline;

  template <class Epilogue>
  struct Shared {
    typename Pipeline::Stages stages;
    u8 for_writers[larger(Epilogue::kSharedBytes, 16)];
    typename Pipeline::Barriers stage_barriers;
    typename Accumulators<C>::Barriers acc_barriers;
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
    typename Pipeline::Producer pipeline{shared.stages, shared.stage_barriers};
    scheduler.for_each([&](const Job& job) { loader.load(pipeline, scheduler.problem, job); });
    wait_until_empty<C.stages>(pipeline);
  }

  __forceinline__ static void multiply(auto& shared, const auto& scheduler, TensorMemory<C> memory) {
    typename Pipeline::Consumer pipeline{shared.stages, shared.stage_barriers};
    if (!Blocks::is_leader()) return scheduler.for_each([&](const Job& job) { Mainloop<C>::relay(pipeline, job); });

    typename Accumulators<C>::Producer accumulators{memory, shared.acc_barriers};
    scheduler.for_each([&](const Job& job) {
      if (job.has_steps())
        accumulators.produce([&](AccumulatorTile acc) { Mainloop<C>::multiply(pipeline, memory, acc, job); });
    });
    wait_until_empty<C.accumulators>(accumulators);
  }

  // A job with no steps has sums of zero, and takes no accumulator.
  __forceinline__ static void finish(auto& shared, const auto& scheduler, TensorMemory<C> memory, auto& epilogue) {
    typename Accumulators<C>::Consumer accumulators{memory, shared.acc_barriers};
    const int partial_index = warpgroup_index();
    epilogue.attach(shared.for_writers);
    scheduler.for_each([&](const Job& job) __attribute__((always_inline)) {
      epilogue.open({scheduler.problem, job, 0, partial_index});
      const AccumulatorTile acc = job.has_steps() ? accumulators.acquire() : AccumulatorTile{};
#pragma unroll 1
      for (int offset = 0; offset < job.rows(); offset += kEpilogueTile.block_m) {
        const Work work = job.rows_from(offset);
        const Reduced<kEpilogueTile> reduced =
            job.has_steps() ? acc.read(offset, partial_index) : Reduced<kEpilogueTile>{};
        if (job.has_steps() && offset + kEpilogueTile.block_m >= job.rows()) accumulators.release();
        epilogue.finish(job, {scheduler.problem, work, 0, partial_index}, reduced);
      }
    });
  }
};

}  // namespace jbs::sm100
