// `RaggedScheduler` schedules a ragged (M-grouped) matmul, whose clusters stride over the output tiles of all groups.
//
// A warp of its own scans the group sizes, finds this CTA's tiles, and puts them in a small queue. The loading warp and
// the consumers wait for each tile there, so they spend neither time nor registers on the scan. The scheduling warp
// waits in turn while the queue is full.
#pragma once

#include "common/matmul/groups.cuh"
#include "common/pipeline/tma_pipeline.cuh"
#include "sm90/matmul/scheduler.cuh"

namespace jbs::sm90 {

template <Config C>
class RaggedScheduler {
  static_assert(C.is_ragged() && C.cluster_blocks == 1);

  static constexpr int kFinished = -2;  // takes the place of a matrix, to end the queue
  using Pipeline = TmaPipeline<TileInfo, 4, 1>;

 public:
  struct alignas(16) Queue {
    typename Pipeline::Stages stages;
    typename Pipeline::Barriers barriers;

    void init(int consumer_warps) { barriers.init(consumer_warps + 1); }  // the loading warp reads it too
  };

  Groups groups;

  void prefetch() const {
    prefetch_to_l1(groups.sizes + min(int(threadIdx.x % 32 * 8), groups.counts.groups - 1));
    prefetch_to_l1(groups.offsets);
    prefetch_to_l1(groups.stacks);
  }

  // Queues all of this CTA's tiles, and then the end mark. The scheduling warp calls it.
  __forceinline__ void fill(Queue& queue, const Problem& problem) const {
    const u32 clusters = clusters_to_use(problem), cluster = blockIdx.x / C.split_k;
    Enqueuer enqueuer{{queue.stages, queue.barriers}, problem, clusters, cluster};
#pragma unroll 1
    for (int batch = 0; batch < problem.batch && cluster < clusters; ++batch) {
      groups.for_each_run(batch, problem, [&](int matrix, u32 start, u32 end) __attribute__((always_inline)) {
        enqueuer.enqueue(batch, matrix, start, end);
      });
    }
    enqueuer.pipeline.put(threadIdx.x % 32 == 0, {.matrix = kFinished});
  }

  __forceinline__ static void for_each(Queue& queue, const Problem& problem, auto visit) {
    typename Pipeline::Consumer pipeline{queue.stages, queue.barriers};
    // If K is split, the reduction's inbox can be used only once. The grid then has a cluster for every tile.
    do {
      const TileInfo tile_info = uniform(pipeline.acquire());
      if (tile_info.matrix == kFinished) return;
      const int rank = Split<C>::rank();
      visit(tile_info.work(Split<C>::step(problem, rank), Split<C>::step(problem, rank + (tile_info.matrix != kVoid))));
      pipeline.release_current();
      __syncwarp();  // without it, ptxas assumes that the whole loop diverges
    } while (C.partials() == 1);
  }

 private:
  // Returns how many clusters take tiles. For a small `block_m`, that is the fewest that need no more waves than all
  // would, since a last wave with idle SMs leaves memory idle too. Any number gives the same results, so this estimate
  // ignores that groups may be cut off, and is made only for a batch of one.
  u32 clusters_to_use(const Problem& problem) const {
    if (C.partials() > 1 || C.block_m > 32 || problem.batch > 1) return gridDim.x / C.split_k;
    const int offset = groups.offset_of(0), end_group = min(offset + groups.counts.experts, groups.counts.groups);
    u32 blocks = 0;
#pragma unroll 4
    for (int group = max(offset, 0) + threadIdx.x % 32; group < end_group; group += 32) {
      blocks += (groups.size_of(0, group) + C.block_m - 1) / C.block_m;
    }
    const u32 tiles = min(__reduce_add_sync(~0u, blocks), 1 << 12) * min(problem.n_blocks<C>(), 1 << 12);
    const u32 rounds = (tiles + gridDim.x - 1) / gridDim.x;
    return rounds > 1 ? (tiles + rounds - 1) / rounds : gridDim.x;
  }

  // An `Enqueuer` queues every `clusters`-th tile of the runs that it is shown.
  struct Enqueuer {
    typename Pipeline::Producer pipeline;
    const Problem& problem;
    u32 clusters;
    u32 skipped;  // tiles that go to other clusters before this cluster's next

    __forceinline__ void enqueue(int batch, int matrix, u32 start, u32 end) {
      const RunTiles<C> tiles(problem, start, end);
      const u32 count = tiles.count();
#pragma unroll 1
      for (; skipped < count; skipped += clusters) {
        pipeline.put(tiles.owns(skipped), tiles.tile_info(skipped, batch, matrix));
      }
      skipped -= count;
    }
  };
};

}  // namespace jbs::sm90
