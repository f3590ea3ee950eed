// A product is a list of token blocks, each of which meets every column of channels in each split of K.
//
// `sm80`'s schedulers find those blocks, as the tiles of a product with one column. Ragged ones take a scan of the
// group sizes, so the kernel that tiles their scales also lists them for the one that multiplies.
#pragma once

#include "common/matmul/grid_scheduler.cuh"
#include "sm100/cluster.cuh"
#include "sm100/matmul/config.cuh"

namespace jbs::sm100 {

template <Config C>
using DenseScheduler = sm80::DenseScheduler<Tiling(C)>;
template <Config C>
using RaggedScheduler = sm80::RaggedScheduler<Tiling(C)>;
template <Config C>
using SegmentedScheduler = sm80::SegmentedScheduler<Tiling(C)>;

// A ragged product may have fewer blocks than it has room for. The rest have no tokens.
template <Config C>
__forceinline__ Work find_m_block(const auto& m_scheduler, Problem problem, u32 index) {
  problem.n = 1;
  Work work;
  if (!m_scheduler.find(problem, index, work)) return {};
  work.end_m = work.first_m + min(work.end_m - work.first_m, C.block_m);
  return work;
}

struct PrecomputedScheduler {
  const Work* work_list;

  bool find(const Problem&, u32 index, Work& work) const { return work = work_list[index], true; }
};

// One block's channels of an output tile, over one split of K.
struct Job : Work {
  u32 number, batch_m_block;

  int rows() const { return end_m - first_m; }
  bool has_steps() const { return first_step < end_step; }

  // Its slice of the tokens from `offset`.
  Work rows_from(int offset) const {
    Work work = *this;
    work.first_m += offset;
    return work;
  }
};

struct JobCounts {
  u32 m_blocks, splits;  // the blocks are those of the whole batch
};

template <Config C, class MScheduler>
struct Scheduler {
  MScheduler m_scheduler;
  const Problem& problem;
  JobCounts counts;

  // The splits of the same results have consecutive numbers.
  __forceinline__ Job job(u32 tile, u32 split, int rank) const {
    const RasterPosition at(tile, counts.m_blocks, problem.n_blocks<Tiling(C)>(), problem.raster_group);
    Job job{find_m_block<C>(m_scheduler, problem, at.m_block), (tile * C.blocks() + rank) * counts.splits + split,
            at.m_block};
    job.n_tile = (at.n_block * C.blocks() + rank) * C.wg_n_tiles;
    const int first = job.first_step, steps = max(job.end_step - first, 0);
    job.first_step = first + steps * split / counts.splits, job.end_step = first + steps * (split + 1) / counts.splits;
    return job;
  }

  // Clusters stride over the jobs, and each warp works the sequence out for itself.
  __forceinline__ void for_each(auto visit) const {
    using Blocks = Cluster<C.blocks()>;
    const u32 count = counts.m_blocks * problem.n_blocks<Tiling(C)>() * counts.splits;
#pragma unroll 1
    for (u32 index = Blocks::index(); index < count; index += Blocks::count()) {
      const Job next = job(index / counts.splits, index % counts.splits, Blocks::rank());
      if (next.rows() > 0) visit(next);
    }
  }
};

}  // namespace jbs::sm100
