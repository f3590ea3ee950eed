// Where an output tile lies in a product, from its number.
#pragma once

#include "common/matmul/config.cuh"

namespace jbs::matmul {

// Tiles of one weight are numbered down a band of token blocks first, so that the band's activations stay in L2 while
// the weights stream past.
struct Banded {
  u32 token_block, column;

  Banded(u32 tile, u32 token_blocks, u32 columns, u32 band) {
    const u32 per_band = band * columns, in_band = tile % per_band, band_start = tile / per_band * band;
    const u32 height = min(band, token_blocks - band_start);
    token_block = band_start + in_band % height, column = in_band / height;
  }
};

// The batch shares one x and one matrix, and each of it sums over a range of K that only the GPU knows.
// Mirrors Segments in jax_blockscale/reference/matmul.py.
template <Tiling C>
struct Segments {
  static constexpr int kGrainTiles = 2;
  static_assert(kGrainTiles % C.stage_tiles() == 0, "a stage cannot stop at a segment's end");

  const int32* bounds;  // [batch + 1]

  void confine(Work& work, const Problem& problem) const {
    work.matrix = 0;
    work.first_step = step_at(problem, work.batch), work.end_step = step_at(problem, work.batch + 1);
    work.is_void = work.first_step >= work.end_step;
  }

 private:
  int step_at(const Problem& problem, int index) const {
    const u32 k_tile = min(max(__ldg(bounds + index), 0) / kTileDepth, problem.k_tiles);
    return k_tile / kGrainTiles * (kGrainTiles / C.stage_tiles());
  }
};

}  // namespace jbs::matmul
