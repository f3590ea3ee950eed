// What Hopper's matmul kernel is built for.
#pragma once

#include "common/matmul/config.cuh"

namespace jbs::sm90 {

using namespace matmul;

// Mirrors Config in jax_blockscale/backends/cuda/sm90/matmul/config.py, which explains each field.
struct Options {
  int cluster_blocks, m_splits;
  bool looks_ahead, swap_ab, moves_registers, direct_epilogue;
};

struct Config : Tiling, Options {
  constexpr Config with_block_m(int tile_m) const {
    Config config = *this;
    config.block_m = tile_m, config.m_splits = ceil_div(tile_m * m_splits, block_m);
    return config;
  }
};

// TMA's coordinates for a tile's first token. A ragged tile must stop at its group's end, and the engine
// clips only at the end of an axis. So there a "matrix" is any window of `height` rows, numbered by where it ends.
struct FirstRow {
  int row, matrix;
};
template <Config C>
inline FirstRow first_row_of(const Problem& problem, const Work& work, int batch, int height) {
  if constexpr (!C.is_ragged()) return {work.first_m, batch};
  return {height - (work.end_m - work.first_m), batch * problem.m + work.end_m};
}

}  // namespace jbs::sm90
