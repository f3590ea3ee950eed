// A *scheduler* gives a CTA its work, by calling `visit(work)` from `for_each`. The producer and the consumers each
// call it, and get the same sequence. The schedulers here need no communication for that, unlike the one in
// scheduler_grouped.cuh.
#pragma once

#include "common/matmul/raster.cuh"
#include "sm90/matmul/config.cuh"

namespace jbs::sm90 {

// `NoQueue` is the shared memory of a scheduler whose sequence each warp works out for itself.
struct NoQueue {
  u64 unused[2];
  void init(int) {}
};

// `Split` shares out the steps of K among the CTAs of a split-K cluster.
template <Config C>
struct Split {
  static int rank() { return blockIdx.x % C.split_k; }
  // Returns the first step of the CTA with this rank, which is also the end of the steps of the one before it.
  static int step(const Problem& problem, int rank) {
    return ceil_div(problem.k_tiles, C.block_k_tiles()) * rank / C.split_k;
  }
};

// A `GridScheduler` gives each cluster one output tile, and each of its CTAs a range of K. The grid is (N blocks times
// `split_k`, M blocks, batch), which spares short kernels any division before their first load.
template <Config C>
struct GridScheduler {
  using Queue = NoQueue;

  static void for_each(Queue&, const Problem& problem, auto visit) {
    visit(Work{.batch = int(blockIdx.z),
               .matrix = int(blockIdx.z),
               .first_m = int(blockIdx.y * C.block_m),
               .end_m = problem.m,
               .n_tile = int(blockIdx.x / C.split_k * C.block_n_tiles()),
               .first_step = Split<C>::step(problem, Split<C>::rank()),
               .end_step = Split<C>::step(problem, Split<C>::rank() + 1),
               .m_block = int(blockIdx.y),
               .m_blocks = int(gridDim.y)});
  }
};

// A `PersistentScheduler` has at most one CTA for each SM, and each strides over the output tiles in raster order. The
// CTAs of a cluster take adjacent M blocks of the same N block, even if the last of them then has no rows.
template <Config C>
struct PersistentScheduler {
  static_assert(C.partials() == 1, "the reduction's inbox is used once");

  using Queue = NoQueue;

  static void for_each(Queue&, const Problem& problem, auto visit) {
    const u32 m_blocks = ceil_div(problem.m, C.block_m * C.cluster_blocks);
    const u32 clusters = gridDim.x / C.cluster_blocks, rank = blockIdx.x % C.cluster_blocks;
    const u32 n_blocks = problem.n_blocks<C>(), per_batch = m_blocks * n_blocks;
    for (u32 tile = blockIdx.x / C.cluster_blocks; tile < problem.batch * per_batch; tile += clusters) {
      const RasterPosition at(tile % per_batch, m_blocks, n_blocks, problem.raster_group);
      visit(Work{.batch = int(tile / per_batch),
                 .matrix = int(tile / per_batch),
                 .first_m = int((at.m_block * C.cluster_blocks + rank) * C.block_m),
                 .end_m = problem.m,
                 .n_tile = int(at.n_block * C.block_n_tiles()),
                 .first_step = 0,
                 .end_step = Split<C>::step(problem, 1),
                 .m_block = int(at.m_block),
                 .m_blocks = int(m_blocks)});
    }
  }
};

// A `SegmentedScheduler` is a persistent scheduler that restricts each tile to its segment of K.
template <Config C, class Bounds = Segments<C>>
struct SegmentedScheduler {
  using Queue = NoQueue;

  Bounds segments;

  __forceinline__ void for_each(Queue& queue, const Problem& problem, auto visit) const {
    PersistentScheduler<C>::for_each(queue, problem, [&](Work work) __attribute__((always_inline)) {
      segments.confine(work, problem);
      visit(work);
    });
  }
};

}  // namespace jbs::sm90
