// This file defines how a matmul kernel tiles its problem, and the terms that the NVIDIA kernels share.
//
// A matmul computes x [M, K] times a weight [K, N]. The weight is stored as [N, K], so a *row* of either operand runs
// along K. By default A and B are swapped (`swap_ab`): the weight is the MMA's A operand, which can be decoded in
// registers, and M is the MMA's column count, which can be as small as 8.
//
// - An *output tile* is the `block_m` by `block_n` results of one CTA.
// - A *weight tile* is 64 of N by 64 of K (common/format/weight_tile.cuh). `n_tiles`, `k_tiles` and such names
//   count these.
// - A *consumer* is a warpgroup that multiplies. A CTA has `warpgroups_n` by `warpgroups_k` of them, and each takes
//   `wg_n_tiles` by `wg_k_tiles` weight tiles from a pipeline stage.
// - A *step* is the `block_k` of K that one pipeline stage holds.
// - The *partials* of a result are its split-K sums, one for each warpgroup that works on it.
// - A *ragged* matmul is M-grouped: each group of rows of x has its own weight (groups.cuh).
// - A *segmented* matmul is K-grouped: each result of the batch sums over its own range of K (raster.cuh).
#pragma once

#include "common/ptx/warpgroup.cuh"

namespace jbs::matmul {

// A `Tiling` is a kernel's compile-time shape. The generated source sets its fields by name from `Tiling` in
// jax_blockscale/backends/gpu/matmul/config.py, which explains each of them.
struct Tiling {
  int block_m, warpgroups_n, wg_n_tiles;
  int warpgroups_k = 1;
  int wg_k_tiles, stages, m_granularity, chunk_fragments;
  bool unrolls_chunks;
  int split_k = 1;                   // CTAs of a cluster that split K
  int stage_chunks = 1;              // epilogue chunks whose operands share a pipeline stage
  bool is_in_tensor_memory = false;  // the accumulators are in tensor memory, which gives a thread other n

  constexpr int consumers() const { return warpgroups_n * warpgroups_k; }
  constexpr int block_n_tiles() const { return warpgroups_n * wg_n_tiles; }
  constexpr int block_k_tiles() const { return warpgroups_k * wg_k_tiles; }
  constexpr int block_k() const { return block_k_tiles() * kTileK; }
  constexpr int partials() const { return warpgroups_k * split_k; }

  constexpr bool is_ragged() const { return m_granularity > 0; }

  // A ragged kernel has a mainloop for each of several `tile_m`, the rows of x that its MMAs take. These are every
  // multiple of `m_granularity`, and half of it where that is whole n8 fragments.
  constexpr int has_half_tile() const { return m_granularity > kFragmentM; }
  constexpr int tile_m_count() const { return is_ragged() ? has_half_tile() + block_m / m_granularity : 1; }

  // The warpgroups that hold the partials of a tile share out its n8 fragments. Each finishes those that it owns, in
  // chunks of `chunk_fragments`.
  constexpr int fragments() const { return block_m / kFragmentM; }
  constexpr int owned_fragments() const { return ceil_div(fragments(), partials()); }
  constexpr int chunks() const { return owned_fragments() / chunk_fragments; }
  // Returns the rows that `count` chunks span, over all of those warpgroups.
  constexpr int chunk_m(int count = 1) const {
    return smaller(count * chunk_fragments * partials(), fragments()) * kFragmentM;
  }
};

// Returns a kernel's `tile_m` at `index`. This and the next function are not members of `Tiling`, since NVRTC reads a
// template argument from global memory when one of its methods is called at run time.
template <Tiling C>
constexpr int tile_m_at(int index) {
  constexpr int kStep = C.m_granularity, kHalfTiles = C.has_half_tile();
  return kStep > 0 ? larger((index + 1 - kHalfTiles) * kStep, kStep / 2) : C.block_m;
}

// Returns the index of the smallest `tile_m` that holds `rows`.
template <Tiling C>
constexpr int tile_m_index_for(int rows) {
  constexpr int kStep = larger(C.m_granularity, 1), kHalfTiles = C.has_half_tile(), kCount = C.tile_m_count();
  return kCount == 1 || rows <= tile_m_at<C>(0) ? 0 : ceil_div(rows, kStep) - 1 + kHalfTiles;
}

// A `Problem` holds a matmul's run-time sizes. The generated source checks its fields by name.
struct Problem {
  int batch, m, n, k_tiles;
  int x_is_batched;  // zero if the whole batch shares one x
  int raster_group;  // blocks of M whose activations stay in L2 together (raster.cuh)

  int n_tiles() const { return ceil_div(n, kTileN); }
  // Returns the number of output tiles along N.
  template <Tiling C>
  u32 n_blocks() const {
    return ceil_div(n_tiles(), C.block_n_tiles());
  }
};

// `Reduced` holds a thread's accumulators after the split-K reduction: the n8 fragments that its warpgroup owns, each
// as {even n, odd n} at two adjacent m.
template <Tiling C>
struct Reduced {
  float4 fragments[C.owned_fragments()][C.wg_n_tiles];

  // Returns all of `acc`, which a warpgroup owns where K is not split.
  __forceinline__ static Reduced from_unsplit(const Accumulator<C.block_m> (&acc)[C.wg_n_tiles]) {
    Reduced reduced;
    static_for<C.fragments() * C.wg_n_tiles>([&](auto i) {
      reduced.fragments[i / C.wg_n_tiles][i % C.wg_n_tiles] = acc[i % C.wg_n_tiles].fragment(i / C.wg_n_tiles);
    });
    return reduced;
  }
};

// A `Work` is what a scheduler gives a CTA: one output tile, and a range of K.
struct Work {
  int batch, matrix;         // indices: `batch` of x and the results, `matrix` of the weights and biases
  int first_m, end_m;        // the tile's first row, and the first row that it must not write
  int n_tile;                // the first weight tile along N
  int first_step, end_step;  // the range of K, in steps
  int m_block, m_blocks;     // the tile's index among those that read the same weights, and their count
  bool is_void;              // the results are zero: the rows are in no group, or the segment is empty
};

}  // namespace jbs::matmul
