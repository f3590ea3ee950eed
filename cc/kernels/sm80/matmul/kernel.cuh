// epilogue(x @ w + bias) on any GPU from Ampere on, assembled from a scheduler, a loader, a mainloop and an epilogue.
//
// All warps both load and multiply. Shared memory holds first the rings, then the teams' sums, and then whatever the
// writers need, with a barrier of the whole block between each and the next.
#pragma once

#include "common/epilogue/epilogue.cuh"
#include "common/matmul/grid_scheduler.cuh"
#include "common/matmul/split_k_workspace.cuh"
#include "common/matmul/tile_m_dispatch.cuh"
#include "common/ptx/pdl.cuh"
#include "sm80/matmul/loader.cuh"

namespace jbs::sm80 {

// `kSharedBytes` is what the launch provides.
template <Tiling C, class Mainloop, int kSharedBytes>
class Matmul {
 public:
  __forceinline__ static void run(const auto& scheduler, const Problem& problem, const auto& loader, auto epilogue) {
    Work work;
    if (!scheduler.find(problem, blockIdx.x, work)) return;
    const Patch<C> patch = patch_of(problem, work);
    const Totals<C> totals = multiply(loader, patch, [&] { epilogue.open(patch); });
    finish(epilogue, patch, totals);
  }

  // Where K is split between blocks, one kernel runs this and the next one `join`.
  __forceinline__ static void run_split(const auto& scheduler, const Problem& problem, const auto& loader, u32 splits,
                                        Partial<C>* partials) {
    allow_next_kernel();
    Work work;
    if (!scheduler.find(problem, blockIdx.x / splits, work)) return;
    const u32 steps = work.end_step, split = blockIdx.x % splits;
    work.first_step = steps * split / splits, work.end_step = steps * (split + 1) / splits;
    const Patch<C> patch = patch_of(problem, work);
    partials[blockIdx.x].write(patch, multiply(loader, patch, [] {}));
  }

  __forceinline__ static void join(const auto& scheduler, const Problem& problem, u32 splits,
                                   const Partial<C>* partials, auto epilogue) {
    Work work;
    if (!scheduler.find(problem, blockIdx.x, work)) return;
    const Patch<C> patch = patch_of(problem, work);
    epilogue.open(patch);
    wait_for_previous_kernel();
    finish(epilogue, patch, Partial<C>::add(patch, partials + blockIdx.x * splits, splits));
  }

 private:
  template <class T>
  static T& shared() {
    static_assert(sizeof(T) <= kSharedBytes);
    extern __shared__ __align__(1024) u8 memory[];
    return *reinterpret_cast<T*>(memory);
  }

  static Patch<C> patch_of(const Problem& problem, const Work& work) {
    const u32 group = C.consumers() == 1 ? 0 : warpgroup_index();
    return {problem, work, int(group % C.channel_groups), C.k_groups == 1 ? 0 : int(group / C.channel_groups)};
  }

  // `meanwhile` runs while the first stages are on their way.
  template <class Loader>
  __forceinline__ static Totals<C> multiply(const Loader& loader, const Patch<C>& patch, auto meanwhile) {
    typename Loader::Ring ring(loader, shared<typename Loader::Stages[C.k_groups]>()[patch.part], patch);
    meanwhile();
    Accumulator<C.tokens> sums[C.group_tiles];
    multiply_narrowed<C>(C.width_index(patch.work.end_token - patch.work.token), sums,
                         [&](auto, auto& narrow)
                             __attribute__((always_inline)) { Mainloop::multiply(loader, ring, patch, narrow); });
    wait_for_copy_groups<0>();  // the last write zeros
    if constexpr (C.k_groups == 1) {
      return Totals<C>::of_whole(sums);
    } else {
      __syncthreads();
      return shared<Inbox<C>>().reduce(sums, patch);
    }
  }

  template <class Epilogue>
  __forceinline__ static void finish(Epilogue& epilogue, const Patch<C>& patch, const Totals<C>& totals) {
    if constexpr (Epilogue::kSharedBytes > 0) {
      __syncthreads();
      epilogue.attach(shared<u8[Epilogue::kSharedBytes]>());
    }
    decltype(nullptr) no_ring{};
    epilogue.finish(no_ring, patch, totals);
  }
};

}  // namespace jbs::sm80
