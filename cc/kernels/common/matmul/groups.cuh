// This file finds the output tiles of a ragged (M-grouped) matmul, whose group sizes only the GPU knows.
//
// A *group* is a range of rows of x that meet one weight. The `experts` groups from `offset` on are *local*: their
// weights are here. A *run* is the rows of one local group, or the rows before or after all local groups, whose results
// are zero. A warp scans 32 groups at a time, with a lane for each.
#pragma once

#include "common/matmul/raster.cuh"
#include "common/ptx/warp.cuh"

namespace jbs::matmul {

constexpr int kVoid = -1;  // takes the place of a matrix, for rows in no local group

// `Groups` points to the arrays of `Groups` in jax_blockscale/problems/groups.py, which defines them.
struct Groups {
  struct Counts {
    int groups, experts;
  };

  const int32 *sizes, *offsets, *stacks;
  Counts counts;

  int offset_of(int batch) const { return max(min(offsets[batch], counts.groups), -counts.experts); }
  u32 size_of(int batch, int group) const { return max(sizes[u64(batch) * counts.groups + group], 0); }

  // Calls `visit(matrix, start, end)` in the whole warp, with a run of rows in each lane. Runs may be empty, and over
  // all calls they hold each row exactly once.
  __forceinline__ void for_each_run(int batch, const Problem& problem, auto visit) const {
    const int lane = threadIdx.x % 32, offset = offset_of(batch),
              end_group = min(offset + counts.experts, counts.groups);
    const int first_matrix = stacks[batch] * counts.experts - offset;
    u32 local_start = 0, local_end = 0;
#pragma unroll 1
    for (int first = 0; first < end_group; first += 32) {
      const int group = first + lane;
      const u32 size = group < end_group ? size_of(batch, group) : 0;
      const u32 end = min(local_end + running_sum(size, problem.m), problem.m);
      const u32 before = __shfl_up_sync(~0u, end, 1), start = lane == 0 ? local_end : before;
      local_start = max(local_start, __reduce_max_sync(~0u, group < offset ? end : 0));
      local_end = __reduce_max_sync(~0u, end);
      visit(first_matrix + group, start, group < offset ? start : end);
    }
    visit(kVoid, lane == 0 ? local_end : 0, lane == 0 ? problem.m : lane == 1 ? local_start : 0);
  }
};

// A `TileInfo` is an output tile of a ragged matmul: a `Work` without its range of K.
struct TileInfo {
  int batch, matrix, first_m, end_m, n_tile, m_block, m_blocks;

  Work work(int first_step, int end_step) const {
    return {batch, max(matrix, 0), first_m, end_m, n_tile, first_step, end_step, m_block, m_blocks, matrix == kVoid};
  }
};

// `RunTiles` numbers the output tiles of a warp's 32 runs consecutively.
template <Tiling C>
class RunTiles {
 public:
  __forceinline__ RunTiles(const Problem& problem, u32 start, u32 end)
      : problem_(problem),
        start_(start),
        end_(end),
        n_blocks_(problem.n_blocks<C>()),
        m_blocks_((end - start + C.block_m - 1) / C.block_m),
        end_tile_(running_sum(m_blocks_ * n_blocks_)) {}

  u32 count() const { return __reduce_max_sync(~0u, end_tile_); }
  // Returns whether `tile` lies in this lane's run. Only then is this lane's `tile_info` valid.
  bool owns(u32 tile) const { return in_run(tile) < m_blocks_ * n_blocks_; }

  __forceinline__ TileInfo tile_info(u32 tile, int batch, int matrix) const {
    const RasterPosition at(owns(tile) ? in_run(tile) : 0, max(m_blocks_, 1u), n_blocks_, problem_.raster_group);
    // A group's tiles have as nearly equal heights as can be, so that no SM gets only the full ones.
    constexpr u32 kGranularity = smaller(C.m_granularity, C.block_m);
    const u32 granules = (end_ - start_ + kGranularity - 1) / kGranularity, each = granules / max(m_blocks_, 1u);
    const auto edge = [&](u32 block) {
      return int(min(start_ + kGranularity * (block * each + min(block, granules - m_blocks_ * each)), end_));
    };
    return {batch,           matrix,        edge(at.m_block), edge(at.m_block + 1), int(at.n_block * C.block_n_tiles()),
            int(at.m_block), int(m_blocks_)};
  }

 private:
  u32 in_run(u32 tile) const { return tile - (end_tile_ - m_blocks_ * n_blocks_); }

  const Problem& problem_;
  u32 start_, end_, n_blocks_, m_blocks_, end_tile_;
};

}  // namespace jbs::matmul
