// A grid has a block for each output tile and each of the `splits` of K. Schedulers find a tile from its number.
#pragma once

#include "common/matmul/groups.cuh"

namespace jbs::sm80 {

using namespace matmul;

// Each `find` gives work over all of K, and whether there is such a tile.
template <Tiling C>
struct DenseScheduler {
  __forceinline__ static bool find(const Problem& problem, u32 tile, Work& work) {
    const u32 token_blocks = ceil_div(problem.tokens, C.tokens), per_batch = token_blocks * problem.columns<C>();
    work = {.end_token = problem.tokens, .end_step = ceil_div(problem.k_tiles, C.stage_tiles())};
    if (token_blocks == 1 && problem.batch == 1) {  // spares the shortest kernels any division before their first load
      work.channel_tile = tile * C.channel_tiles();
    } else {
      const Banded at(tile % per_batch, token_blocks, problem.columns<C>(), problem.band);
      work.batch = work.matrix = tile / per_batch;
      work.token = at.token_block * C.tokens, work.channel_tile = at.column * C.channel_tiles();
    }
    return true;
  }
};

template <Tiling C>
struct SegmentedScheduler {
  Segments<C> segments;

  __forceinline__ bool find(const Problem& problem, u32 tile, Work& work) const {
    DenseScheduler<C>::find(problem, tile, work);
    segments.confine(work, problem);
    return true;
  }
};

// Each of the batch has as many blocks as its groups could need. Every warp reads their sizes for itself.
template <Tiling C>
struct RaggedScheduler {
  Groups groups;

  __forceinline__ bool find(const Problem& problem, u32 tile, Work& work) const {
    const int batch = tile % problem.batch;
    u32 skipped = tile / problem.batch;
    bool is_found = false;
    Ticket ticket{};
    groups.for_each_run(batch, problem, [&](int matrix, u32 start, u32 end) __attribute__((always_inline)) {
      if (is_found) return;
      const RunTiles<C> tiles(problem, start, end);
      const u32 owners = __ballot_sync(~0u, tiles.owns(skipped));
      is_found = owners != 0;
      if (is_found) ticket = uniform(tiles.ticket(skipped, batch, matrix), __ffs(owners) - 1);
      skipped -= tiles.count();
    });
    work = ticket.work(0, ticket.matrix == kVoid ? 0 : ceil_div(problem.k_tiles, C.stage_tiles()));
    return is_found;
  }
};

}  // namespace jbs::sm80
