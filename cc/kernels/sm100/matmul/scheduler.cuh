// This file hands out the kernel's jobs. A *job* is one CTA's part of an output tile, over one split of K.
//
// An *M block* is up to `block_m` rows of x that meet the same weight. Each M block meets every block of N, in each
// split of K. The schedulers of common/matmul/grid_scheduler.cuh find the M blocks, as the tiles of a matmul whose N is
// 1. In a ragged matmul that takes a scan of the group sizes, so the kernel that tiles the scales also lists the M
// blocks for the kernel that multiplies.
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
using SegmentedScheduler = sm80::SegmentedScheduler<Tiling(C), matmul::Segments<Tiling(C)>>;

// Returns M block number `index`. A ragged matmul may need fewer blocks than it numbers, and the rest have no rows.
template <Config C>
__forceinline__ Work find_m_block(const auto& m_scheduler, Problem problem, u32 index) {
  problem.n = 1;
  Work work;
  if (!m_scheduler.find(problem, index, work)) return {};
  work.end_m = work.first_m + min(work.end_m - work.first_m, C.block_m);
  return work;
}

// A `PrecomputedScheduler` reads the M blocks from the list that `tile_scales` wrote.
struct PrecomputedScheduler {
  const Work* work_list;

  bool find(const Problem&, u32 index, Work& work) const {
    work = work_list[index];
    return true;
  }
};

// A `Job` is the `Work` of one CTA, over one split of K.
struct Job : Work {
  u32 number;         // the job's index in the split-K workspace
  u32 batch_m_block;  // the index of its M block among those of the whole batch

  int rows() const { return end_m - first_m; }
  bool has_steps() const { return first_step < end_step; }

  // Returns the job without its first `offset` rows, which is how the epilogue names a subtile.
  Work rows_from(int offset) const {
    Work work = *this;
    work.first_m += offset;
    return work;
  }
};

struct JobCounts {
  u32 m_blocks, splits;  // the M blocks of the whole batch, and the splits of K
};

// A `Scheduler` makes jobs from the M blocks that `MScheduler` finds.
template <Config C, class MScheduler>
struct Scheduler {
  MScheduler m_scheduler;
  const Problem& problem;
  JobCounts counts;

  // Returns the job of the CTA with this `rank` in its cluster. Splits of the same results have consecutive numbers.
  __forceinline__ Job job(u32 tile, u32 split, int rank) const {
    const RasterPosition at(tile, counts.m_blocks, problem.n_blocks<Tiling(C)>(), problem.raster_group);
    Job job{find_m_block<C>(m_scheduler, problem, at.m_block), (tile * C.blocks() + rank) * counts.splits + split,
            at.m_block};
    job.n_tile = (at.n_block * C.blocks() + rank) * C.wg_n_tiles;
    const int first = job.first_step, steps = max(job.end_step - first, 0);
    job.first_step = first + steps * split / counts.splits;
    job.end_step = first + steps * (split + 1) / counts.splits;
    return job;
  }

  // Calls `visit` on each of this CTA's jobs that has rows. Clusters stride over the jobs, and each warp works out the
  // sequence for itself.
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
