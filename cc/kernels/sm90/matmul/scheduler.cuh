// Schedulers hand a block its work. Producer and consumers each walk the same sequence.
#pragma once

#include "common/matmul/raster.cuh"
#include "sm90/matmul/config.cuh"

namespace jbs::sm90 {

// For schedulers whose sequence each warp works out for itself.
struct NoQueue {
  u64 unused[2];
  void init(int) {}
};

// What the block of this rank in a cluster takes of K.
template <Config C>
struct Split {
  static int rank() { return blockIdx.x % C.split_k; }
  static int step(const Problem& problem, int rank) {
    return ceil_div(problem.k_tiles, C.stage_tiles()) * rank / C.split_k;
  }
};

// One output tile for each cluster, whose blocks take a range of K each. The grid is (channel blocks
// times split_k, token blocks, batch), which spares short kernels any division before their first load.
template <Config C>
struct GridScheduler {
  using Queue = NoQueue;

  static void for_each(Queue&, const Problem& problem, auto visit) {
    visit(Work{.batch = int(blockIdx.z),
               .matrix = int(blockIdx.z),
               .token = int(blockIdx.y * C.tokens),
               .end_token = problem.tokens,
               .channel_tile = int(blockIdx.x / C.split_k * C.channel_tiles()),
               .first_step = Split<C>::step(problem, Split<C>::rank()),
               .end_step = Split<C>::step(problem, Split<C>::rank() + 1),
               .turn = int(blockIdx.y),
               .turns = int(gridDim.y)});
  }
};

// A block for each SM, striding over the output tiles. The blocks of a cluster take neighbouring tokens of the same
// channels, even if the last then has none.
template <Config C>
struct PersistentScheduler {
  static_assert(C.parts() == 1, "the reduction's inbox is used once");

  using Queue = NoQueue;

  static void for_each(Queue&, const Problem& problem, auto visit) {
    const u32 token_blocks = ceil_div(problem.tokens, C.tokens * C.cluster_blocks);
    const u32 clusters = gridDim.x / C.cluster_blocks, rank = blockIdx.x % C.cluster_blocks;
    const u32 columns = problem.columns<C>(), per_batch = token_blocks * columns;
    for (u32 tile = blockIdx.x / C.cluster_blocks; tile < problem.batch * per_batch; tile += clusters) {
      const Banded at(tile % per_batch, token_blocks, columns, problem.band);
      visit(Work{.batch = int(tile / per_batch),
                 .matrix = int(tile / per_batch),
                 .token = int((at.token_block * C.cluster_blocks + rank) * C.tokens),
                 .end_token = problem.tokens,
                 .channel_tile = int(at.column * C.channel_tiles()),
                 .first_step = 0,
                 .end_step = Split<C>::step(problem, 1),
                 .turn = int(at.token_block),
                 .turns = int(token_blocks)});
    }
  }
};

// The same, over segments of K.
template <Config C>
struct SegmentedScheduler {
  using Queue = NoQueue;

  Segments<C> segments;

  __forceinline__ void for_each(Queue& queue, const Problem& problem, auto visit) const {
    PersistentScheduler<C>::for_each(queue, problem, [&](Work work) __attribute__((always_inline)) {
      segments.confine(work, problem);
      visit(work);
    });
  }
};

}  // namespace jbs::sm90
