// What a matmul kernel is built for, and what it is called with.
#pragma once

#include "common/tiles.cuh"

namespace jbs::sm90 {

constexpr int kQuadTokens = 8;

// Mirrors Config in jax_blockscale/backends/cuda/sm90/config.py, which explains each field.
struct Config {
  int tokens, channel_groups, group_tiles, k_groups, depth, split_k, cluster_blocks, stages, bands, chunk_quads,
      stage_chunks, grain;
  bool looks_ahead, transposes, moves_registers, unrolls_chunks, skips_turn;

  constexpr int consumers() const { return channel_groups * k_groups; }
  constexpr int channel_tiles() const { return channel_groups * group_tiles; }
  constexpr int stage_tiles() const { return k_groups * depth; }
  constexpr int parts() const { return k_groups * split_k; }

  constexpr bool is_ragged() const { return grain > 0; }

  // A width is a number of tokens that its MMAs can take: half a grain if that is whole quads, and each multiple.
  constexpr int halves() const { return grain > kQuadTokens; }
  constexpr int widths() const { return is_ragged() ? halves() + tokens / grain : 1; }
  constexpr int width(int index) const {
    return is_ragged() ? larger((index + 1 - halves()) * grain, grain / 2) : tokens;
  }
  // Of the first that holds `count`.
  constexpr int width_index(int count) const {
    return widths() == 1 || count <= width(0) ? 0 : ceil_div(count, grain) - 1 + halves();
  }

  constexpr Config narrowed(int width) const {
    Config narrow = *this;
    narrow.tokens = width, narrow.bands = ceil_div(width * bands, tokens);
    return narrow;
  }

  constexpr int quads() const { return tokens / kQuadTokens; }
  constexpr int owned_quads() const { return ceil_div(quads(), parts()); }
  constexpr int chunks() const { return owned_quads() / chunk_quads; }
  // That `count` chunks span, over all parts.
  constexpr int chunk_tokens(int count = 1) const {
    return smaller(count * chunk_quads * parts(), quads()) * kQuadTokens;
  }
};

struct Problem {
  int batch, tokens, channels, k_tiles;
  int x_is_batched;  // else one x meets every weight
  int band;          // token blocks that the persistent schedule keeps in L2 together

  int channel_tiles() const { return ceil_div(channels, kTileChannels); }
};

// A thread's finished sums: for each quad that its warpgroup owns, {even channel, odd channel} at two tokens.
template <Config C>
struct Totals {
  float4 quads[C.owned_quads()][C.group_tiles];
};

// One block's share of the product.
struct Work {
  int batch, matrix;     // of the activations and results, and of the weights and biases
  int token, end_token;  // the tile's first, and the first that it must not write
  int channel_tile;
  int first_step, end_step;  // a step is one pipeline stage of K
  int turn, turns;           // among the tiles that multiply by the same weights
  bool is_void;              // its tokens are in no group, or its segment is empty, so its results are zero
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
