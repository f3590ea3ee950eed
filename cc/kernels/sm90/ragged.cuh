// The scheduler for groups of tokens that each have a weight of their own, and whose sizes only the GPU knows.
//
// Clusters stride over the output tiles of all groups. A warp of its own reads the sizes, finds this block's tiles and
// queues them for the producer and the consumers, so neither spends time or registers on that.
#pragma once

#include "common/warp.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/scheduler.cuh"

namespace jbs::sm90 {

// Mirrors Groups in jax_blockscale/reference/groups.py.
struct Groups {
  struct Counts {
    int groups, experts;
  };

  const int32 *sizes, *offsets, *stacks;
  Counts counts;
};

template <Config C>
class RaggedScheduler {
  static_assert(C.is_ragged() && C.cluster_blocks == 1);

  struct Ticket {
    int batch, matrix, token, end_token, channel_tile, turn, turns;
  };
  static constexpr int kVoid = -1, kFinished = -2;  // in place of a matrix
  using Ring = Pipeline<Ticket, 4, 1>;

 public:
  struct alignas(16) Queue {
    typename Ring::Stages stages;
    typename Ring::Barriers barriers;

    void init(int consumer_warps) { barriers.init(consumer_warps + 1); }
  };

  Groups groups;

  void prefetch() const {
    prefetch_to_l1(groups.sizes + min(int(threadIdx.x % 32 * 8), groups.counts.groups - 1));
    prefetch_to_l1(groups.offsets), prefetch_to_l1(groups.stacks);
  }

  // The scheduling warp's part. Each lane takes one of 32 groups at a time.
  __forceinline__ void fill(Queue& queue, const Problem& problem) const {
    const u32 clusters = clusters_to_use(problem), cluster = blockIdx.x / C.split_k;
    Dealer dealer{{queue.stages, queue.barriers}, problem, clusters, cluster};
    const int lane = threadIdx.x % 32, count = groups.counts.groups, experts = groups.counts.experts;
#pragma unroll 1
    for (int batch = 0; batch < problem.batch && cluster < clusters; ++batch) {
      const int offset = offset_of(batch), end_group = min(offset + experts, count);
      const int first_matrix = groups.stacks[batch] * experts - offset;
      u32 local_start = 0, local_end = 0;
#pragma unroll 1
      for (int first = 0; first < end_group; first += 32) {
        const int group = first + lane;
        const u32 size = group < end_group ? size_of(batch, group) : 0;
        const u32 end = min(local_end + running_sum(size, problem.tokens), problem.tokens);
        const u32 before = __shfl_up_sync(~0u, end, 1), start = lane == 0 ? local_end : before;
        local_start = max(local_start, __reduce_max_sync(~0u, group < offset ? end : 0));
        local_end = __reduce_max_sync(~0u, end);
        dealer.deal(batch, first_matrix + group, start, group < offset ? start : end);
      }
      dealer.deal(batch, kVoid, lane == 0 ? local_end : 0, lane == 0 ? problem.tokens : lane == 1 ? local_start : 0);
    }
    dealer.ring.put(lane == 0, {.matrix = kFinished});
  }

  __forceinline__ static void for_each(Queue& queue, const Problem& problem, auto visit) {
    typename Ring::Consumer ring{queue.stages, queue.barriers};
    do {
      const Ticket ticket = uniform(ring.acquire());
      if (ticket.matrix == kFinished) return;
      const bool is_void = ticket.matrix == kVoid;
      visit(Work{.batch = ticket.batch,
                 .matrix = max(ticket.matrix, 0),
                 .token = ticket.token,
                 .end_token = ticket.end_token,
                 .channel_tile = ticket.channel_tile,
                 .first_step = Split<C>::step(problem, Split<C>::rank()),
                 .end_step = Split<C>::step(problem, Split<C>::rank() + !is_void),
                 .turn = ticket.turn,
                 .turns = ticket.turns,
                 .is_void = is_void});
      __syncwarp(), ring.release_current(), __syncwarp();  // or ptxas takes the whole loop to diverge
    } while (C.parts() == 1);  // the reduction's inbox is used once, so then the grid has a cluster for every tile
  }

 private:
  static u32 columns_of(const Problem& problem) { return ceil_div(problem.channel_tiles(), C.channel_tiles()); }
  int offset_of(int batch) const {
    return max(min(groups.offsets[batch], groups.counts.groups), -groups.counts.experts);
  }
  u32 size_of(int batch, int group) const { return max(groups.sizes[u64(batch) * groups.counts.groups + group], 0); }

  // For narrow tiles, as few as take no more rounds than all would: a last round with idle SMs leaves memory idle too.
  // Any number gives the same results, so this ignores groups that are cut off, and counts only a lone product.
  u32 clusters_to_use(const Problem& problem) const {
    if (C.parts() > 1 || C.tokens > 32 || problem.batch > 1) return gridDim.x / C.split_k;
    const int offset = offset_of(0), end_group = min(offset + groups.counts.experts, groups.counts.groups);
    u32 blocks = 0;
#pragma unroll 4
    for (int group = max(offset, 0) + threadIdx.x % 32; group < end_group; group += 32) {
      blocks += (size_of(0, group) + C.tokens - 1) / C.tokens;
    }
    const u32 tiles = min(__reduce_add_sync(~0u, blocks), 1 << 12) * min(columns_of(problem), 1 << 12);
    const u32 rounds = (tiles + gridDim.x - 1) / gridDim.x;
    return rounds > 1 ? (tiles + rounds - 1) / rounds : gridDim.x;
  }

  struct Dealer {
    typename Ring::Producer ring;
    const Problem& problem;
    u32 clusters;
    u32 skipped;  // tiles that go to other clusters before the next of this one's

    // Each lane brings the tokens of one group.
    __forceinline__ void deal(int batch, int matrix, u32 start, u32 end) {
      const u32 columns = columns_of(problem);
      const u32 blocks = (end - start + C.tokens - 1) / C.tokens, end_tile = running_sum(blocks * columns);
      const u32 tiles = __reduce_max_sync(~0u, end_tile);
#pragma unroll 1
      for (; skipped < tiles; skipped += clusters) {
        const u32 tile = skipped - (end_tile - blocks * columns);
        const bool is_own = tile < blocks * columns;
        const Banded at(is_own ? tile : 0, max(blocks, 1u), columns, problem.band);
        // A group's tiles are as equal as can be, so that no cluster's stride meets only the full ones.
        constexpr u32 kGrain = smaller(C.grain, C.tokens);
        const u32 grains = (end - start + kGrain - 1) / kGrain, each = grains / max(blocks, 1u);
        const auto edge = [&](u32 block) {
          return int(min(start + kGrain * (block * each + min(block, grains - blocks * each)), end));
        };
        ring.put(is_own, {batch, matrix, edge(at.token_block), edge(at.token_block + 1),
                          int(at.column * C.channel_tiles()), int(at.token_block), int(blocks)});
      }
      skipped -= tiles;
    }
  };
};

}  // namespace jbs::sm90
