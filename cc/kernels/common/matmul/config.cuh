// How a matmul kernel cuts up a product, and what it is called with.
#pragma once

#include "common/ptx/warpgroup.cuh"

namespace jbs::matmul {

// Mirrors Tiling in jax_blockscale/backends/gpu/matmul/config.py, which explains each field.
struct Tiling {
  int block_m, warpgroups_n, wg_n_tiles, warpgroups_k, wg_k_tiles, stages, m_granularity, chunk_fragments;
  bool unrolls_chunks;
  int split_k = 1;                   // blocks of a cluster
  int stage_chunks = 1;              // of staged operands
  bool is_in_tensor_memory = false;  // the sums are, which gives a thread other channels

  constexpr int consumers() const { return warpgroups_n * warpgroups_k; }
  constexpr int block_n_tiles() const { return warpgroups_n * wg_n_tiles; }
  constexpr int block_k_tiles() const { return warpgroups_k * wg_k_tiles; }
  constexpr int block_k() const { return block_k_tiles() * kTileK; }
  constexpr int partials() const { return warpgroups_k * split_k; }

  constexpr bool is_ragged() const { return m_granularity > 0; }

  // A width is a number of tokens that its MMAs can take: half a grain if that is whole quads, and each multiple.
  constexpr int has_half_tile() const { return m_granularity > kFragmentM; }
  constexpr int tile_m_count() const { return is_ragged() ? has_half_tile() + block_m / m_granularity : 1; }
  constexpr int tile_m(int index) const {
    return is_ragged() ? larger((index + 1 - has_half_tile()) * m_granularity, m_granularity / 2) : block_m;
  }
  // Of the first that holds `count`.
  constexpr int tile_m_index(int count) const {
    return tile_m_count() == 1 || count <= tile_m(0) ? 0 : ceil_div(count, m_granularity) - 1 + has_half_tile();
  }

  constexpr int fragments() const { return block_m / kFragmentM; }
  constexpr int owned_fragments() const { return ceil_div(fragments(), partials()); }
  constexpr int chunks() const { return owned_fragments() / chunk_fragments; }
  // That `count` chunks span, over all parts.
  constexpr int chunk_m(int count = 1) const {
    return smaller(count * chunk_fragments * partials(), fragments()) * kFragmentM;
  }
};

struct Problem {
  int batch, m, n, k_tiles;
  int x_is_batched;  // else one x meets every weight
  int raster_group;  // token blocks that a schedule keeps in L2 together

  int n_tiles() const { return ceil_div(n, kTileN); }
  // Of output tiles.
  template <Tiling C>
  u32 n_blocks() const {
    return ceil_div(n_tiles(), C.block_n_tiles());
  }
};

// A thread's finished sums: for each quad that its warpgroup owns, {even channel, odd channel} at two tokens.
template <Tiling C>
struct Reduced {
  float4 fragments[C.owned_fragments()][C.wg_n_tiles];

  // Where nothing is split, a warpgroup owns all of its sums.
  __forceinline__ static Reduced from_unsplit(const Accumulator<C.block_m> (&acc)[C.wg_n_tiles]) {
    Reduced reduced;
    static_for<C.fragments() * C.wg_n_tiles>([&](auto i) {
      reduced.fragments[i / C.wg_n_tiles][i % C.wg_n_tiles] = acc[i % C.wg_n_tiles].fragment(i / C.wg_n_tiles);
    });
    return reduced;
  }
};

// One block's share of the product.
struct Work {
  int batch, matrix;   // of the activations and results, and of the weights and biases
  int first_m, end_m;  // the tile's first, and the first that it must not write
  int n_tile;
  int first_step, end_step;  // a step is one pipeline stage of K
  int m_block, m_blocks;     // among the tiles that multiply by the same weights
  bool is_void;              // its tokens are in no group, or its segment is empty, so its results are zero
};

}  // namespace jbs::matmul
