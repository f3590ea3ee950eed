// The scheduler for ragged products.
//
// Clusters stride over the output tiles of all groups. A warp of its own reads the sizes, finds this block's tiles and
// queues them for the producer and the consumers, so neither spends time or registers on that.
#pragma once

#include "common/matmul/groups.cuh"
#include "common/pipeline/tma_pipeline.cuh"
#include "sm90/matmul/scheduler.cuh"

namespace jbs::sm90 {

template <Config C>
class RaggedScheduler {
  static_assert(C.is_ragged() && C.cluster_blocks == 1);

  static constexpr int kFinished = -2;  // in place of a matrix
  using Pipeline = TmaPipeline<TileInfo, 4, 1>;

 public:
  struct alignas(16) Queue {
    typename Pipeline::Stages stages;
    typename Pipeline::Barriers barriers;

    void init(int consumer_warps) { barriers.init(consumer_warps + 1); }
  };

  Groups groups;

  void prefetch() const {
    prefetch_to_l1(groups.sizes + min(int(threadIdx.x % 32 * 8), groups.counts.groups - 1));
    prefetch_to_l1(groups.offsets), prefetch_to_l1(groups.stacks);
  }

  // The scheduling warp's part.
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
    do {
      const TileInfo tile_info = uniform(pipeline.acquire());
      if (tile_info.matrix == kFinished) return;
      const int rank = Split<C>::rank();
      visit(tile_info.work(Split<C>::step(problem, rank), Split<C>::step(problem, rank + (tile_info.matrix != kVoid))));
      pipeline.release_current(), __syncwarp();  // or ptxas takes the whole loop to diverge
    } while (C.partials() == 1);  // the reduction's inbox is used once, so then the grid has a cluster for every tile
  }

 private:
  // For narrow tiles, as few as take no more rounds than all would: a last round with idle SMs leaves memory idle too.
  // Any number gives the same results, so this ignores groups that are cut off, and counts only a lone product.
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

  struct Enqueuer {
    typename Pipeline::Producer pipeline;
    const Problem& problem;
    u32 clusters;
    u32 skipped;  // tiles that go to other clusters before the next of this one's

    __forceinline__ void enqueue(int batch, int matrix, u32 start, u32 end) {
      const RunTiles<C> tiles(problem, start, end);
      const u32 count = tiles.count();
#pragma unroll 1
      for (; skipped < count; skipped += clusters)
        pipeline.put(tiles.owns(skipped), tiles.tile_info(skipped, batch, matrix));
      skipped -= count;
    }
  };
};

}  // namespace jbs::sm90
