// This file maps a tile's number to its position in the output, and a segmented matmul's tile to its range of K.
#pragma once

#include "common/matmul/config.cuh"

namespace jbs::matmul {

// A `RasterPosition` is the position of an output tile in grouped raster order. Tiles are numbered down a *raster
// group* of M blocks first, and then along N, so that the group's activations stay in L2 while the weights stream past.
struct RasterPosition {
  u32 m_block, n_block;

  RasterPosition(u32 tile, u32 m_blocks, u32 n_blocks, u32 raster_group) {
    const u32 per_group = raster_group * n_blocks, in_group = tile % per_group,
              group_start = tile / per_group * raster_group;
    const u32 height = min(raster_group, m_blocks - group_start);
    m_block = group_start + in_group % height;
    n_block = in_group / height;
  }
};

// `Segments` gives each result of a segmented (K-grouped) matmul a range of K that only the GPU knows. The whole batch
// shares one x and one weight. `Segments` in jax_blockscale/problems/groups.py defines the bounds.
template <Tiling C>
struct Segments {
  static constexpr int kAlignmentTiles = 2;
  static_assert(kAlignmentTiles % C.block_k_tiles() == 0, "a stage cannot stop at a segment's end");

  const int32* bounds;  // [batch + 1]

  // Restricts `work` to its segment.
  void confine(Work& work, const Problem& problem) const {
    work.matrix = 0;
    work.first_step = step_at(problem, work.batch);
    work.end_step = step_at(problem, work.batch + 1);
    work.is_void = work.first_step >= work.end_step;
  }

 private:
  int step_at(const Problem& problem, int index) const {
    const u32 k_tile = min(max(__ldg(bounds + index), 0) / kTileK, problem.k_tiles);
    return k_tile / kAlignmentTiles * (kAlignmentTiles / C.block_k_tiles());
  }
};

// `UnalignedSegments` are segments that start and end anywhere. Each counts its steps from its own start, and the
// loader fills the rest of the last with zeros.
template <Tiling C>
struct UnalignedSegments {
  const int32* bounds;  // [batch + 1]
  int k;

  // Returns a segment's start and its end.
  int2 span(int index) const {
    const int start = min(max(__ldg(bounds + index), 0), k);
    return {start, min(max(__ldg(bounds + index + 1), start), k)};
  }

  void confine(Work& work, const Problem&) const {
    const int2 own = span(work.batch);
    work.matrix = 0;
    work.first_step = 0;
    work.end_step = ceil_div(own.y - own.x, C.block_k());
    work.is_void = work.end_step == 0;
  }
};

}  // namespace jbs::matmul
