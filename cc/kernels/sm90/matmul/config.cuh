// This file defines the compile-time configuration of Hopper's matmul kernel. common/matmul/config.cuh defines the
// terms.
#pragma once

#include "common/matmul/config.cuh"

namespace jbs::sm90 {

using namespace matmul;

// `Options` holds Hopper's choices beyond the `Tiling`. The generated source sets its fields by name from `Config` in
// jax_blockscale/backends/cuda/sm90/matmul/config.py, which explains each of them.
struct Options {
  int cluster_blocks, m_splits, resident_rows;
  bool promotes, looks_ahead, swap_ab, holds_x_scales, moves_registers, direct_epilogue;
};

struct Config : Tiling, Options {
  // Returns the configuration of a ragged kernel's mainloop for tiles of up to `tile_m` rows.
  constexpr Config with_block_m(int tile_m) const {
    Config config = *this;
    config.block_m = tile_m;
    config.m_splits = ceil_div(tile_m * m_splits, block_m);
    return config;
  }
};

// A `FirstRow` is the TMA coordinates of a tile's first row.
struct FirstRow {
  int row, matrix;
};

// Returns the coordinates for a box of `height` rows. A ragged tile must stop at its group's end, but TMA clips only at
// the end of an axis. So a ragged kernel's tensor maps have a "matrix" for every window of `height` rows, numbered by
// the row at which it ends, and a tile takes the window that ends where the tile does.
template <Config C>
inline FirstRow first_row_of(const Problem& problem, const Work& work, int batch, int height) {
  if constexpr (!C.is_ragged()) return {work.first_m, batch};
  return {height - (work.end_m - work.first_m), batch * problem.m + work.end_m};
}

}  // namespace jbs::sm90
