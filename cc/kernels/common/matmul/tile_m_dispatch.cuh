// This file dispatches on a tile's M. A tile of a ragged matmul has anything from one row to `block_m`, so the kernel
// holds a mainloop for each of several `tile_m`, and picks one for each tile.
#pragma once

#include "common/matmul/config.cuh"

namespace jbs::matmul {

// Calls `multiply(Index<tile_m>{}, tile_acc)` for the `tile_m` of this `index`. It then copies `tile_acc` to the first
// rows of `acc`, and zeroes the others.
template <Tiling C>
__forceinline__ void dispatch_tile_m(int index, Accumulator<C.block_m> (&acc)[C.wg_n_tiles], auto multiply) {
  static_for<C.tile_m_count()>([&](auto candidate) __attribute__((always_inline)) {
    if (min(u32(index), C.tile_m_count() - 1u) != candidate) return;  // tells the compiler that one of them runs
    constexpr int kTileM = tile_m_at<C>(candidate.value);
    Accumulator<kTileM> tile_acc[C.wg_n_tiles];
    multiply(Index<kTileM>{}, tile_acc);
    static_for<C.wg_n_tiles>([&](int tile) {
      acc[tile] = {};
      static_for<kTileM / 2>([&](int i) { acc[tile].values[i] = tile_acc[tile].values[i]; });
    });
  });
}

}  // namespace jbs::matmul
