// Schedulers hand a block its work. Producer and consumers each walk the same sequence.
#pragma once

#include "sm90/config.cuh"

namespace jbs::sm90 {

// One output tile for each cluster, whose blocks take a range of K each. The grid is (channel blocks
// times split_k, token blocks, batch), which spares short kernels any division before their first load.
template <Config C>
struct GridScheduler {
  static int split_rank() { return blockIdx.x % C.split_k; }

  static void for_each(const Problem& problem, auto visit) {
    const int steps = ceil_div(problem.k_tiles, C.stage_tiles());
    visit(Work{.batch = int(blockIdx.z),
               .token = int(blockIdx.y * C.tokens),
               .channel_tile = int(blockIdx.x / C.split_k * C.channel_tiles()),
               .first_step = steps * split_rank() / C.split_k,
               .end_step = steps * (split_rank() + 1) / C.split_k});
  }
};

// A block for each SM, striding over the output tiles. Tiles are numbered down a band of token blocks
// first, so that the band's activations stay in L2 while the weights stream past. The blocks of a
// cluster take neighbouring tokens of the same channels, even if the last then has none.
template <Config C>
struct PersistentScheduler {
  static_assert(C.parts() == 1, "the reduction's inbox is used once");

  static int split_rank() { return 0; }

  static void for_each(const Problem& problem, auto visit) {
    const u32 token_blocks = ceil_div(problem.tokens, C.tokens * C.cluster_blocks);
    const u32 clusters = gridDim.x / C.cluster_blocks, rank = blockIdx.x % C.cluster_blocks;
    const u32 columns = ceil_div(problem.channel_tiles(), C.channel_tiles());
    const u32 per_batch = token_blocks * columns, per_band = problem.band * columns;
    for (u32 tile = blockIdx.x / C.cluster_blocks; tile < problem.batch * per_batch; tile += clusters) {
      const u32 in_batch = tile % per_batch, in_band = in_batch % per_band;
      const u32 band_start = in_batch / per_band * problem.band;
      const u32 height = min(u32(problem.band), token_blocks - band_start);
      visit(Work{.batch = int(tile / per_batch),
                 .token = int(((band_start + in_band % height) * C.cluster_blocks + rank) * C.tokens),
                 .channel_tile = int(in_band / height * C.channel_tiles()),
                 .first_step = 0,
                 .end_step = ceil_div(problem.k_tiles, C.stage_tiles())});
    }
  }
};

}  // namespace jbs::sm90
