// The reader that takes the copy engine.
#pragma once

#include "common/epilogue/readers.cuh"
#include "common/ptx/tma.cuh"
#include "sm90/matmul/swizzle.cuh"

namespace jbs::sm90 {

// For full-size operands. They follow the last step of K through the ring, so they arrive while the mainloop
// ends, and take no shared memory of their own. The copy engine reads zeros past the edges.
template <Config C, class T, int kSpan, bool kIsBatched>
struct StagedReader : Reader {
  using Tile = SwizzledTile<T, kSpan, C.chunk_tokens(C.stage_chunks)>;
  static constexpr int kStagedBytes = C.channel_tiles() * sizeof(Tile);

  const TensorMap* map;

  void prefetch() const { map->prefetch(); }

  void stage(u8* to, Barrier& barrier, const Work& work, int chunk) const {
    const int token = work.token + chunk * C.chunk_tokens(), batch = kIsBatched ? work.batch : 0;
#pragma unroll 1
    for (int box = 0; box < C.channel_tiles() * Tile::kPanels; ++box) {
      const int column = work.channel_tile * kTileChannels / kSpan + box * Tile::kPanelColumns;
      map->load(to + box * sizeof(Tile::panels[0]), int3{column, token, batch}, barrier);
    }
  }

  auto read(const Patch<C>& patch, Place place, u8* staged) const {
    Tile& tile = reinterpret_cast<Tile*>(staged)[patch.channel_group * C.group_tiles + place.tile];
    const int quad = patch.owns(place.chunk, place.slot) ? patch.quad(place.chunk % C.stage_chunks, place.slot) : 0;
    return load_vector<typename Tile::Elements>(tile.at(quad, place.token));
  }
};

}  // namespace jbs::sm90
