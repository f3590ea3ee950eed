// The writer that takes the copy engine.
#pragma once

#include "common/epilogue/writers.cuh"
#include "common/ptx/tma.cuh"
#include "sm90/matmul/swizzle.cuh"

namespace jbs::sm90 {

// Through shared memory and the copy engine, which clips the edges and drains under the next tile's MMAs.
// Each store takes `kStoreTokens`: a chunk or the whole tile.
template <Config C, class T, int kSpan, int kStoreTokens>
struct StagedWriter : Writer {
  static_assert(C.parts() == 1, "a warpgroup must own whole tiles");

  using Element = T;
  using Tile = SwizzledTile<T, kSpan, C.tokens>;
  static constexpr bool kChecksEdges = false;
  static constexpr int kSharedBytes = round_up(C.channel_tiles() * sizeof(Tile), 1024);

  const TensorMap* map;

  void begin(const Patch<C>& patch) {
    drain();
    sync_team(patch.channel_group, 1);
  }

  void put(const Patch<C>& patch, Place place, auto first, auto second) const {
    const int quad = patch.quad(place.chunk, place.slot);
    store_vector(tile(patch, place.tile).at(quad, place.token), narrow<T>(first));
    store_vector(tile(patch, place.tile).at(quad, place.token + 1), narrow<T>(second));
  }

  void flush(const Patch<C>& patch, int chunk) {
    const Work& work = patch.work;
    const int token = chunk * C.chunk_tokens() / kStoreTokens * kStoreTokens;
    const bool is_last = chunk + 1 == C.chunks() || patch.skips(chunk + 1);
    if (kStoreTokens > C.chunk_tokens() && !is_last) return;
    fence_for_copy_engine();
    sync_team(patch.channel_group, 1);
    if (warpgroup_thread() != 0) return;
    const FirstRow at = first_row_of<C>(patch.problem, work, work.batch, C.tokens);
    static_for<C.group_tiles * Tile::kPanels>([&](int box) {
      const int channel = work.channel_tile * kTileChannels + patch.first_channel();
      map->store(tile(patch, box / Tile::kPanels).panels[box % Tile::kPanels][token / kQuadTokens],
                 {channel / kSpan + box * Tile::kPanelColumns, at.row + token, at.matrix});
    });
  }

  // The shared memory must outlive the stores that read it.
  void drain() {
    if (warpgroup_thread() == 0) wait_for_store_reads<0>();
  }

  Tile& tile(const Patch<C>& patch, int index) const {
    return reinterpret_cast<Tile*>(shared)[patch.channel_group * C.group_tiles + index];
  }
};

}  // namespace jbs::sm90
