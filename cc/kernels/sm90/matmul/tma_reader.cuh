// A `TmaReader` loads a full-size operand of an epilogue by TMA, which reads zeros past the edges.
//
// The operand follows the last step of K through the mainloop's pipeline. So it arrives while the mainloop ends, and
// takes no shared memory of its own. The producer calls `stage`, and a consumer calls `read` once the stage is full.
#pragma once

#include "common/epilogue/readers.cuh"
#include "common/ptx/tma.cuh"
#include "sm90/matmul/swizzle.cuh"

namespace jbs::sm90 {

template <Config C, class T, int kSpan, bool kIsBatched>
struct TmaReader : Reader {
  using Tile = SwizzledTile<T, kSpan, C.chunk_m(C.stage_chunks)>;
  static constexpr int kStagedBytes = C.block_n_tiles() * sizeof(Tile);

  const TensorMap* map;

  void prefetch() const { map->prefetch(); }

  void stage(u8* to, Barrier& barrier, const Work& work, int chunk) const {
    const int m = work.first_m + chunk * C.chunk_m(), batch = kIsBatched ? work.batch : 0;
#pragma unroll 1
    for (int box = 0; box < C.block_n_tiles() * Tile::kAtoms; ++box) {
      const int column = work.n_tile * kTileN / kSpan + box * Tile::kAtomColumns;
      map->load(to + box * sizeof(Tile::atoms[0]), int3{column, m, batch}, barrier);
    }
  }

  auto read(const Subtile<C>& subtile, Place place, u8* staged) const {
    Tile& tile = reinterpret_cast<Tile*>(staged)[subtile.wg_n * C.wg_n_tiles + place.tile];
    const int n8 =
        subtile.owns(place.chunk, place.slot) ? subtile.fragment(place.chunk % C.stage_chunks, place.slot) : 0;
    return load_vector<typename Tile::Elements>(tile.at(n8, place.m));
  }
};

}  // namespace jbs::sm90
