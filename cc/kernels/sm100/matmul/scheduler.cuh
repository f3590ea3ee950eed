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
__forceinline__ Work token_block(const auto& finder, Problem problem, u32 index) {
  problem.channels = 1;
  Work work;
  if (!finder.find(problem, index, work)) return {};
  work.end_token = work.token + min(work.end_token - work.token, C.tokens);
  return work;
}

struct ListedBlocks {
  const Work* list;

  bool find(const Problem&, u32 index, Work& work) const { return work = list[index], true; }
};

// One block's channels of an output tile, over one split of K.
struct Job : Work {
  u32 number, token_block;

  int tokens() const { return end_token - token; }
  bool has_steps() const { return first_step < end_step; }

  // Its slice of the tokens from `offset`.
  Work slice(int offset) const {
    Work slice = *this;
    slice.token += offset;
    return slice;
  }
};

struct JobCounts {
  u32 token_blocks, splits;  // the blocks are those of the whole batch
};

template <Config C, class Finder>
struct Scheduler {
  Finder finder;
  const Problem& problem;
  JobCounts counts;

  // The splits of the same results have consecutive numbers.
  __forceinline__ Job job(u32 tile, u32 split, int rank) const {
    const Banded at(tile, counts.token_blocks, problem.columns<Tiling(C)>(), problem.band);
    Job job{token_block<C>(finder, problem, at.token_block), (tile * C.blocks() + rank) * counts.splits + split,
            at.token_block};
    job.channel_tile = (at.column * C.blocks() + rank) * C.group_tiles;
    const int first = job.first_step, steps = max(job.end_step - first, 0);
    job.first_step = first + steps * split / counts.splits, job.end_step = first + steps * (split + 1) / counts.splits;
    return job;
  }

  // Clusters stride over the jobs, and each warp works the sequence out for itself.
  __forceinline__ void for_each(auto visit) const {
    using Blocks = Cluster<C.blocks()>;
    const u32 count = counts.token_blocks * problem.columns<Tiling(C)>() * counts.splits;
#pragma unroll 1
    for (u32 turn = Blocks::index(); turn < count; turn += Blocks::count()) {
      const Job next = job(turn / counts.splits, turn % counts.splits, Blocks::rank());
      if (next.tokens() > 0) visit(next);
    }
  }
};

}  // namespace jbs::sm100
