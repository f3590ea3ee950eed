// A `GroupedMainloop` wraps another mainloop for a ragged (M-grouped) matmul. It compiles that `Loop` for each
// `tile_m`, and runs the smallest that holds a tile's rows. A loop may ask for the largest by defining `needs_largest`.
#pragma once

#include "common/matmul/tile_m_dispatch.cuh"
#include "sm90/wgmma.cuh"

namespace jbs::sm90 {

template <Config C, template <Config, class> class Loop, class Loader>
class GroupedMainloop {
  using Largest = Loop<C, Loader>;

 public:
  static constexpr float kAccScale = Largest::kAccScale;
  static constexpr bool kScalesRows = Largest::kScalesRows;

  __forceinline__ static void multiply(const Loader& loader, typename Loader::Pipeline::Consumer& pipeline,
                                       Accumulator<C.block_m> (&acc)[C.wg_n_tiles], const Problem& problem,
                                       const Work& work, int wg_n, int wg_k) {
    int index = tile_m_index_for<C>(work.end_m - work.first_m);
    if constexpr (requires { &Largest::needs_largest; }) {
      if (Largest::needs_largest(loader, pipeline, problem, work, wg_n)) index = C.tile_m_count() - 1;
    }
    dispatch_tile_m<C>(index, acc, [&](auto tile_m, auto& tile_acc) __attribute__((always_inline)) {
      Loop<C.with_block_m(tile_m.value), Loader>::multiply(loader, pipeline, tile_acc, problem, work, wg_n, wg_k);
    });
  }
};

}  // namespace jbs::sm90
