// This header assigns each block its work: one output tile, and one split of K. The M tile varies fastest with the
// block index, so that neighbouring blocks read the same weights. The N tile, the batch and the split follow in that
// order.
#pragma once

#include "gfx950/lds.cuh"
#include "gfx950/matmul/tiling.cuh"

namespace jbs::gfx950 {

// A `ProblemShape` holds a matmul's run-time sizes. It arrives in the kernel's scalars, so every field must be an
// int32.
struct ProblemShape {
  int batch, m, n, k_tiles;
  int m_tiles, n_tiles, splits;
  int x_is_batched;
};

// A `Work` is one block's share of the matmul.
struct Work {
  int split, batch, matrix;
  int first_m, m;  // `m` is zero for a spare block, which has no tile
  int first_n, n;
  int first_k_tile, end_k_tile;
  bool is_zero;  // whether the tile's outputs are all zero, whatever the epilogue gives

  // These return the windows of x and of the weight for one K tile. A K tile past the end is blank.
  Window x(const ProblemShape& problem, int k_tile) const {
    return {u64(problem.x_is_batched ? batch : 0) * problem.m + first_m, m, k_tile, k_tile >= end_k_tile};
  }
  Window w(const ProblemShape& problem, int k_tile) const {
    return {u64(matrix) * problem.n + first_n, n, k_tile, k_tile >= end_k_tile};
  }
};

// Each scheduler's `place` sets the weight matrix, the rows and the range of K for M tile number `index`.
struct DenseScheduler {
  template <Tiling C>
  void place(const ProblemShape& problem, int index, Work& work) const {
    work.matrix = work.batch;
    work.end_k_tile = problem.k_tiles;
    work.first_m = index * C.block_m;
    work.m = smaller(problem.m - work.first_m, C.block_m);
  }
};

// A `SegmentedScheduler` runs a K-grouped matmul: each element of the batch reduces over its own span of K.
struct SegmentedScheduler {
  const int32* spans;  // [batch, 2]: the start and end of each span, in multiples of `kBlockK`

  template <Tiling C>
  void place(const ProblemShape& problem, int index, Work& work) const {
    DenseScheduler{}.place<C>(problem, index, work);
    work.first_k_tile = spans[2 * work.batch] / kBlockK;
    work.end_k_tile = spans[2 * work.batch + 1] / kBlockK;
    work.matrix = 0;
    work.is_zero = work.first_k_tile == work.end_k_tile;
  }
};

// A `RaggedScheduler` runs an M-grouped matmul: each expert's rows use that expert's matrix. The rows before the first
// expert's and after the last expert's get tiles of zeros.
struct RaggedScheduler {
  const int32* bounds;  // [batch, experts + 1]: the experts' row bounds
  const int32* stacks;  // [batch]: which stack of `experts` matrices each element uses
  int experts;

  template <Tiling C>
  void place(const ProblemShape& problem, int index, Work& work) const {
    const int32* own = bounds + u64(work.batch) * (experts + 1);
    for (int expert = -1, start = 0; expert <= experts; ++expert) {
      const int end = expert < experts ? own[expert + 1] : problem.m, tiles = ceil_div(end - start, C.block_m);
      if (index < tiles) {
        work.first_m = start + index * C.block_m;
        work.m = smaller(end - work.first_m, C.block_m);
        work.is_zero = expert < 0 || expert == experts;
        if (!work.is_zero) {
          work.matrix = stacks[work.batch] * experts + expert;
          work.end_k_tile = problem.k_tiles;
        }
        return;
      }
      index -= tiles;
      start = end;
    }
  }
};

template <Tiling C>
__forceinline__ Work work_of_block(const auto& scheduler, const ProblemShape& problem) {
  const u32 column = blockIdx.x / problem.m_tiles, matrix = column / problem.n_tiles;
  Work work{.split = int(matrix / problem.batch), .batch = int(matrix % problem.batch)};
  work.first_n = column % problem.n_tiles * C.block_n;
  work.n = smaller(problem.n - work.first_n, C.block_n);
  scheduler.template place<C>(problem, blockIdx.x % problem.m_tiles, work);

  // Split-K: narrow the range of K tiles to this block's split.
  const int split_k_tiles = ceil_div(work.end_k_tile - work.first_k_tile, problem.splits);
  work.first_k_tile += work.split * split_k_tiles;
  work.end_k_tile = smaller(work.first_k_tile + split_k_tiles, work.end_k_tile);
  return work;
}

}  // namespace jbs::gfx950
