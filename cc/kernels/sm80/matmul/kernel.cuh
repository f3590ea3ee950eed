// This file is the matmul kernel for every GPU from Ampere on, which computes `epilogue(x @ w + bias)`. Start here: it
// assembles a scheduler, a loader, a mainloop and an epilogue. common/matmul/config.cuh defines the terms.
//
// A CTA takes one output tile, or one split of its K. All warps both load and multiply, in the teams that loader.cuh
// defines. Shared memory holds first the teams' pipelines, then their split-K partials, and then the writers' buffers.
// The whole CTA waits at a barrier between each use and the next.
#pragma once

#include "common/epilogue/epilogue.cuh"
#include "common/matmul/grid_scheduler.cuh"
#include "common/matmul/split_k_workspace.cuh"
#include "common/matmul/tile_m_dispatch.cuh"
#include "common/ptx/pdl.cuh"
#include "sm80/matmul/loader.cuh"

namespace jbs::sm80 {

// `kSharedBytes` is the dynamic shared memory that the launch provides.
template <Tiling C, class Mainloop, int kSharedBytes>
class Matmul {
 public:
  // Runs the whole matmul, where K is not split between CTAs.
  __forceinline__ static void run(const auto& scheduler, const Problem& problem, const auto& loader, auto epilogue) {
    Work work;
    if (!scheduler.find(problem, blockIdx.x, work)) return;
    const Subtile<C> subtile = subtile_of(problem, work);
    const Reduced<C> reduced = multiply(loader, subtile, [&] { epilogue.open(subtile); });
    finish(epilogue, subtile, reduced);
  }

  // Writes the partial of one split of K to the workspace. The next kernel runs `reduce_splits`.
  __forceinline__ static void run_split(const auto& scheduler, const Problem& problem, const auto& loader, u32 splits,
                                        Partial<C>* partials) {
    pdl_launch_dependents();
    Work work;
    if (!scheduler.find(problem, blockIdx.x / splits, work)) return;
    const u32 steps = work.end_step, split = blockIdx.x % splits;
    work.first_step = steps * split / splits;
    work.end_step = steps * (split + 1) / splits;
    const Subtile<C> subtile = subtile_of(problem, work);
    partials[blockIdx.x].write(subtile, multiply(loader, subtile, [] {}));
  }

  // Adds a tile's partials in a fixed order, and runs the epilogue on the sums.
  __forceinline__ static void reduce_splits(const auto& scheduler, const Problem& problem, u32 splits,
                                            const Partial<C>* partials, auto epilogue) {
    Work work;
    if (!scheduler.find(problem, blockIdx.x, work)) return;
    const Subtile<C> subtile = subtile_of(problem, work);
    epilogue.open(subtile);
    pdl_wait();
    finish(epilogue, subtile, Partial<C>::add(subtile, partials + blockIdx.x * splits, splits));
  }

 private:
  template <class T>
  static T& shared() {
    static_assert(sizeof(T) <= kSharedBytes);
    extern __shared__ __align__(1024) u8 memory[];
    return *reinterpret_cast<T*>(memory);
  }

  static Subtile<C> subtile_of(const Problem& problem, const Work& work) {
    const u32 warpgroup = C.consumers() == 1 ? 0 : warpgroup_index();
    return {problem, work, int(warpgroup % C.warpgroups_n), C.warpgroups_k == 1 ? 0 : int(warpgroup / C.warpgroups_n)};
  }

  // Returns this warpgroup's fragments of the tile, summed over the CTA's range of K. `during_first_loads` runs while
  // the first stages are in flight.
  template <class Loader>
  __forceinline__ static Reduced<C> multiply(const Loader& loader, const Subtile<C>& subtile, auto during_first_loads) {
    // Prologue: start the first loads.
    typename Loader::Pipeline pipeline(loader, shared<typename Loader::Stages[C.warpgroups_k]>()[subtile.partial_index],
                                       subtile);
    during_first_loads();

    // Run the mainloop of the smallest `tile_m` that holds the tile's rows. A dgrad's mainloop chooses for itself.
    Accumulator<C.block_m> acc[C.wg_n_tiles];
    if constexpr (requires { Mainloop::kDispatchesTileM; }) {
      Mainloop::multiply(loader, pipeline, subtile, acc);
    } else {
      dispatch_tile_m<C>(tile_m_index_for<C>(subtile.work.end_m - subtile.work.first_m), acc,
                         [&](auto, auto& tile_acc) __attribute__((always_inline)) {
                           Mainloop::multiply(loader, pipeline, subtile, tile_acc);
                         });
    }

    // Drain: the loads past the end of K still write zeros, and must land before shared memory is used again.
    wait_for_copy_groups<0>();

    // Add the teams' partials.
    if constexpr (C.warpgroups_k == 1) {
      return Reduced<C>::from_unsplit(acc);
    } else {
      __syncthreads();
      return shared<Inbox<C>>().reduce(acc, subtile);
    }
  }

  template <class Epilogue>
  __forceinline__ static void finish(Epilogue& epilogue, const Subtile<C>& subtile, const Reduced<C>& reduced) {
    if constexpr (Epilogue::kSharedBytes > 0) {
      __syncthreads();
      epilogue.attach(shared<u8[Epilogue::kSharedBytes]>());
    }
    decltype(nullptr) no_pipeline{};
    epilogue.finish(no_pipeline, subtile, reduced);
  }
};

}  // namespace jbs::sm80
