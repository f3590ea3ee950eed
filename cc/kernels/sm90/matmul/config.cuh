// What Hopper's matmul kernel is built for.
#pragma once

#include "common/matmul/config.cuh"

namespace jbs::sm90 {

using namespace matmul;

// Mirrors Config in jax_blockscale/backends/cuda/sm90/matmul/config.py, which explains each field.
struct Options {
  int cluster_blocks, bands;
  bool looks_ahead, transposes, moves_registers, skips_turn;
};

struct Config : Tiling, Options {
  constexpr Config narrowed(int width) const {
    Config narrow = *this;
    narrow.tokens = width, narrow.bands = ceil_div(width * bands, tokens);
    return narrow;
  }
};

// The copy engine's coordinates for a tile's first token. A ragged tile must stop at its group's end, and the engine
// clips only at the end of an axis. So there a "matrix" is any window of `height` rows, numbered by where it ends.
struct FirstRow {
  int row, matrix;
};
template <Config C>
inline FirstRow first_row_of(const Problem& problem, const Work& work, int batch, int height) {
  if constexpr (!C.is_ragged()) return {work.token, batch};
  return {height - (work.end_token - work.token), batch * problem.tokens + work.end_token};
}

}  // namespace jbs::sm90
