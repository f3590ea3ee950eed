// How a matmul kernel cuts up a product, and what it is called with.
#pragma once

#include "common/ptx/warpgroup.cuh"

namespace jbs::matmul {

// Mirrors Tiling in jax_blockscale/backends/gpu/matmul/config.py, which explains each field.
struct Tiling {
  int tokens, channel_groups, group_tiles, k_groups, depth, stages, grain, chunk_quads;
  bool unrolls_chunks;
  int split_k = 1;                   // blocks of a cluster
  int stage_chunks = 1;              // of staged operands
  bool is_in_tensor_memory = false;  // the sums are, which gives a thread other channels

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
  int band;          // token blocks that a schedule keeps in L2 together

  int channel_tiles() const { return ceil_div(channels, kTileChannels); }
  // Of output tiles.
  template <Tiling C>
  u32 columns() const {
    return ceil_div(channel_tiles(), C.channel_tiles());
  }
};

// A thread's finished sums: for each quad that its warpgroup owns, {even channel, odd channel} at two tokens.
template <Tiling C>
struct Totals {
  float4 quads[C.owned_quads()][C.group_tiles];

  // Where nothing is split, a warpgroup owns all of its sums.
  __forceinline__ static Totals of_whole(const Accumulator<C.tokens> (&sums)[C.group_tiles]) {
    Totals totals;
    static_for<C.quads() * C.group_tiles>([&](auto i) {
      totals.quads[i / C.group_tiles][i % C.group_tiles] = sums[i % C.group_tiles].quad(i / C.group_tiles);
    });
    return totals;
  }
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

}  // namespace jbs::matmul
