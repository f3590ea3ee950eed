// This file is the B200's matmul kernel, which computes `epilogue(x @ w + bias)` on block-scaled tensor cores. Start
// here. config.cuh defines the terms, and scales.cuh is the kernel that runs before this one.
//
// The kernel is persistent and warp-specialized. Every warp walks the same list of jobs (scheduler.cuh):
// - One loading warp waits for empty pipeline stages, and fills them by TMA. It runs ahead of the MMAs as far as there
//   are stages.
// - One MMA warp waits for a free accumulator tile and for full stages, and issues the MMAs. It runs ahead of the
//   epilogue as far as there are accumulator tiles.
// - Eight epilogue warps wait for a full accumulator tile, read it from tensor memory, and write the results.
//
// A pair of CTAs may share each MMA. Each then loads its own range of N and half of the rows of x, and runs the
// epilogue for its own N. The leader's `full` barriers wait for both CTAs' stages, and its commits reach both CTAs.
#pragma once

#include "sm100/matmul/accumulators.cuh"
#include "sm100/matmul/epilogue.cuh"
#include "sm100/matmul/mainloop.cuh"

namespace jbs::sm100 {

// `kSharedBytes` is the dynamic shared memory that the launch provides.
template <Config C, int kSharedBytes>
class Matmul {
  static_assert(C.block_m % kEpilogueTile.block_m == 0 && C.block_m <= 256 && C.blocks() <= 2 && C.warpgroups_k == 1);

 public:
  template <class Epilogue>
  __forceinline__ static void run(const auto& scheduler, const Loader<C>& loader, Epilogue epilogue) {
    auto& shared = in_shared_memory<Shared<Epilogue>>();
    const int warp = warp_index();
    pdl_launch_dependents();

    // Prologue: initialize the barriers, allocate tensor memory, and wait for the kernel that tiles the scales.
    if (warp == kLoadingWarp && sm90::elect_one()) {
      loader.prefetch();
      shared.stage_barriers.init(1, Blocks::is_leader() ? C.blocks() : 1);
      shared.acc_barriers.init(kEpilogueWarps);
      sm90::fence_barrier_init();
    }
    if constexpr (C.blocks() > 1) Blocks::sync();
    if (warp == kMmaWarp) TensorMemory<C>::allocate(shared.tensor_memory);
    sync_around_tensor_memory();
    const TensorMemory<C> memory(shared.tensor_memory);
    pdl_wait();

    // Take a role.
    if (warp == kLoadingWarp) {
      load(shared, scheduler, loader);
    } else if (warp == kMmaWarp) {
      multiply(shared, scheduler, memory);
    } else {
      finish(shared, scheduler, memory, epilogue);
    }

    // Drain: free tensor memory, once no warp of the cluster uses it.
    sync_around_tensor_memory();
    if (warp == kMmaWarp) memory.deallocate();
  }

  // Adds the partials that a kernel with a `SplitKEpilogue` wrote, and runs the real epilogue on the sums. This is a
  // kernel of its own, with only the epilogue warps, and a CTA for each subtile.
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
  static constexpr int kLoadingWarp = kEpilogueWarps, kMmaWarp = kLoadingWarp + 1;

  using Blocks = Cluster<C.blocks()>;
  using Pipeline = typename Loader<C>::Pipeline;

  template <class Epilogue>
  struct Shared {
    typename Pipeline::Stages stages;
    u8 for_writers[larger(Epilogue::kSharedBytes, 16)];
    typename Pipeline::Barriers stage_barriers;
    typename Accumulators<C>::Barriers acc_barriers;
    u32 tensor_memory;  // the address of the allocation
  };

  template <class T>
  static T& in_shared_memory() {
    static_assert(sizeof(T) == kSharedBytes);
    extern __shared__ __align__(1024) u8 memory[];
    return *reinterpret_cast<T*>(memory);
  }

  // Waits for the whole cluster, with the fences that order tensor-memory instructions across the wait.
  static void sync_around_tensor_memory() {
    __syncwarp();
    fence_before_sync();
    Blocks::sync();
    fence_after_sync();
  }

  // Runs the loading warp.
  __forceinline__ static void load(auto& shared, const auto& scheduler, const Loader<C>& loader) {
    typename Pipeline::Producer pipeline{shared.stages, shared.stage_barriers};
    scheduler.for_each([&](const Job& job) { loader.load(pipeline, scheduler.problem, job); });
    wait_until_empty<C.stages>(pipeline);
  }

  // Runs the MMA warp. Only the leader CTA issues MMAs.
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

  // Runs an epilogue warp. A job with no steps has results of zero, and takes no accumulator tile.
  __forceinline__ static void finish(auto& shared, const auto& scheduler, TensorMemory<C> memory, auto& epilogue) {
    typename Accumulators<C>::Consumer accumulators{memory, shared.acc_barriers};
    const int partial_index = warpgroup_index();
    epilogue.attach(shared.for_writers);
    scheduler.for_each([&](const Job& job) __attribute__((always_inline)) {
      epilogue.open({scheduler.problem, job, 0, partial_index});
      const AccumulatorTile acc = job.has_steps() ? accumulators.acquire() : AccumulatorTile{};
#pragma unroll 1
      for (int offset = 0; offset < job.rows(); offset += kEpilogueTile.block_m) {
        // Read a subtile from tensor memory.
        const Work work = job.rows_from(offset);
        const Reduced<kEpilogueTile> reduced =
            job.has_steps() ? acc.read(offset, partial_index) : Reduced<kEpilogueTile>{};

        // Release the accumulators after the last read, so that the next MMAs need not wait for the stores.
        if (job.has_steps() && offset + kEpilogueTile.block_m >= job.rows()) accumulators.release();

        // Write the subtile.
        epilogue.finish(job, {scheduler.problem, work, 0, partial_index}, reduced);
      }
    });
  }
};

}  // namespace jbs::sm100
