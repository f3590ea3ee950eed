// Schedulers hand a block its work. Producer and consumers each walk the same sequence.
#pragma once

#include "sm90/config.cuh"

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

// Tiles of one weight are numbered down a band of token blocks first, so that the band's activations stay in L2 while
// the weights stream past.
struct Banded {
  u32 token_block, column;

  Banded(u32 tile, u32 token_blocks, u32 columns, u32 band) {
    const u32 per_band = band * columns, in_band = tile % per_band, band_start = tile / per_band * band;
    const u32 height = min(band, token_blocks - band_start);
    token_block = band_start + in_band % height, column = in_band / height;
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
    const u32 columns = ceil_div(problem.channel_tiles(), C.channel_tiles()), per_batch = token_blocks * columns;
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

// The same, where the batch shares one x and one matrix, and each of it sums over a range of K that only the GPU knows.
// Mirrors Segments in jax_blockscale/reference/matmul.py.
template <Config C>
struct SegmentedScheduler {
  static constexpr int kGrainTiles = 2;
  static_assert(kGrainTiles % C.stage_tiles() == 0, "a stage cannot stop at a segment's end");

  using Queue = NoQueue;

  const int32* bounds;  // [batch + 1]

  __forceinline__ void for_each(Queue& queue, const Problem& problem, auto visit) const {
    PersistentScheduler<C>::for_each(queue, problem, [&](Work work) __attribute__((always_inline)) {
      work.matrix = 0;
      work.first_step = step_at(problem, work.batch), work.end_step = step_at(problem, work.batch + 1);
      work.is_void = work.first_step >= work.end_step;
      visit(work);
    });
  }

 private:
  int step_at(const Problem& problem, int index) const {
    const u32 k_tile = min(max(__ldg(bounds + index), 0) / kTileDepth, problem.k_tiles);
    return k_tile / kGrainTiles * (kGrainTiles / C.stage_tiles());
  }
};

}  // namespace jbs::sm90
