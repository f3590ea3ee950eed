// What a matmul kernel is built for, and what it is called with.
#pragma once

#include "common/tiles.cuh"

namespace jbs::sm90 {

constexpr int kQuadTokens = 8;

// Mirrors Config in jax_blockscale/backends/cuda/sm90/config.py, which explains each field.
struct Config {
  int tokens, channel_groups, group_tiles, k_groups, depth, split_k, cluster_blocks, stages, bands, chunk_quads,
      stage_chunks;
  bool looks_ahead, transposes, moves_registers, unrolls_chunks;

  constexpr int consumers() const { return channel_groups * k_groups; }
  constexpr int channel_tiles() const { return channel_groups * group_tiles; }
  constexpr int stage_tiles() const { return k_groups * depth; }
  constexpr int parts() const { return k_groups * split_k; }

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
  int batch, token, channel_tile;
  int first_step, end_step;  // a step is one pipeline stage of K
};

}  // namespace jbs::sm90
