// These schedulers serve kernels that find an output tile from its number, such as sm80's, whose grid has a CTA for
// each tile and each split of K.
//
// Each has a `find(problem, tile, work)`, which sets `work` to that tile over the whole of its K, and returns whether
// the tile exists.
#pragma once

#include "common/matmul/groups.cuh"

namespace jbs::sm80 {

using namespace matmul;

template <Tiling C>
struct DenseScheduler {
  __forceinline__ static bool find(const Problem& problem, u32 tile, Work& work) {
    const u32 m_blocks = ceil_div(problem.m, C.block_m), per_batch = m_blocks * problem.n_blocks<C>();
    work = {.end_m = problem.m, .end_step = ceil_div(problem.k_tiles, C.block_k_tiles())};
    if (m_blocks == 1 && problem.batch == 1) {  // spares the shortest kernels any division before their first load
      work.n_tile = tile * C.block_n_tiles();
    } else {
      const RasterPosition at(tile % per_batch, m_blocks, problem.n_blocks<C>(), problem.raster_group);
      work.batch = work.matrix = tile / per_batch;
      work.first_m = at.m_block * C.block_m;
      work.n_tile = at.n_block * C.block_n_tiles();
    }
    return true;
  }
};

template <Tiling C, class Bounds = Segments<C>>
struct SegmentedScheduler {
  Bounds segments;

  __forceinline__ bool find(const Problem& problem, u32 tile, Work& work) const {
    DenseScheduler<C>::find(problem, tile, work);
    segments.confine(work, problem);
    return true;
  }
};

// A `RaggedScheduler` numbers as many tiles for each of the batch as its groups could need, so some may not exist.
// Every warp scans the group sizes for itself.
template <Tiling C>
struct RaggedScheduler {
  Groups groups;

  __forceinline__ bool find(const Problem& problem, u32 tile, Work& work) const {
    const int batch = tile % problem.batch;
    u32 skipped = tile / problem.batch;
    bool is_found = false;
    TileInfo tile_info{};
    groups.for_each_run(batch, problem, [&](int matrix, u32 start, u32 end) __attribute__((always_inline)) {
      if (is_found) return;
      const RunTiles<C> tiles(problem, start, end);
      const u32 owners = __ballot_sync(~0u, tiles.owns(skipped));
      is_found = owners != 0;
      if (is_found) tile_info = uniform(tiles.tile_info(skipped, batch, matrix), __ffs(owners) - 1);
      skipped -= tiles.count();
    });
    work = tile_info.work(0, tile_info.matrix == kVoid ? 0 : ceil_div(problem.k_tiles, C.block_k_tiles()));
    return is_found;
  }
};

}  // namespace jbs::sm80
