// A `TmaWriter` stages an epilogue's result in shared memory and stores it by TMA, which clips the edges. The stores
// drain while the next tile's MMAs run.
//
// Each warpgroup has its own part of the buffer, and its first thread issues the stores. That thread waits at a barrier
// for the warpgroup's writes before it stores. Before the next tile's writes, the warpgroup waits for that thread to
// see its stores read the buffer.
#pragma once

#include "common/epilogue/writers.cuh"
#include "common/ptx/tma.cuh"
#include "sm90/matmul/swizzle.cuh"

namespace jbs::sm90 {

// Each store takes `kStoreM` rows: a chunk or the whole tile.
template <Config C, class T, int kSpan, int kStoreM>
struct TmaWriter : Writer {
  static_assert(C.partials() == 1, "a warpgroup must own whole tiles");

  using Element = T;
  using Tile = SwizzledTile<T, kSpan, C.block_m>;
  static constexpr bool kChecksEdges = false;
  static constexpr int kSharedBytes = round_up(C.block_n_tiles() * sizeof(Tile), 1024);

  const TensorMap* map;

  void begin(const Subtile<C>& subtile) {
    drain();
    sync_team(subtile.wg_n, 1);
  }

  void put(const Subtile<C>& subtile, Place place, auto first, auto second) const {
    const int n8 = subtile.fragment(place.chunk, place.slot);
    store_vector(tile(subtile, place.tile).at(n8, place.m), narrow<T>(first));
    store_vector(tile(subtile, place.tile).at(n8, place.m + 1), narrow<T>(second));
  }

  void flush(const Subtile<C>& subtile, int chunk) {
    const Work& work = subtile.work;
    const int m = chunk * C.chunk_m() / kStoreM * kStoreM;
    const bool is_last = chunk + 1 == C.chunks() || subtile.skips(chunk + 1);
    if (kStoreM > C.chunk_m() && !is_last) return;
    fence_async_proxy();
    sync_team(subtile.wg_n, 1);
    if (warpgroup_thread() != 0) return;
    const FirstRow at = first_row_of<C>(subtile.problem, work, work.batch, C.block_m);
    static_for<C.wg_n_tiles * Tile::kAtoms>([&](int box) {
      const int n = work.n_tile * kTileN + subtile.first_n();
      map->store(tile(subtile, box / Tile::kAtoms).atoms[box % Tile::kAtoms][m / kFragmentM],
                 {n / kSpan + box * Tile::kAtomColumns, at.row + m, at.matrix});
    });
  }

  // Waits until the stores have read the shared memory, which must outlive them.
  void drain() {
    if (warpgroup_thread() == 0) wait_for_store_reads<0>();
  }

  Tile& tile(const Subtile<C>& subtile, int index) const {
    return reinterpret_cast<Tile*>(shared)[subtile.wg_n * C.wg_n_tiles + index];
  }
};

}  // namespace jbs::sm90
