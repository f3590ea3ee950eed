// Readers bring an epilogue's operands to the thread that holds the matching sums.
#pragma once

#include "sm90/patch.cuh"
#include "sm90/swizzle.cuh"
#include "sm90/tma.cuh"

namespace jbs::sm90 {

// The steps that a reader may take, besides `read(patch, place, staged)`.
struct Reader {
  static constexpr bool kChecksEdges = false;
  static constexpr int kStagedBytes = 0;  // of a pipeline stage

  // In the producer.
  void prefetch() const {}
  void stage(u8*, Barrier&, const Work&, int) const {}
  // In a consumer, before the mainloop.
  void open(const auto&) {}
};

// What a reader takes of a stage. Swizzles repeat every 1024 bytes.
template <class R>
constexpr int kRoom = round_up(R::kStagedBytes, 1024);

// For scalars and columns: they wait in registers while the mainloop runs.
template <Config C, class Input>
struct HeldReader : Reader {
  Input input;
  decltype(input.template load<2>({})) held[C.group_tiles];

  void open(const Patch<C>& patch) {
    static_for<C.group_tiles>([&](int tile) { held[tile] = input.template load<2>(patch.top_site(tile)); });
  }
  auto read(const Patch<C>&, Place place, u8*) const { return held[place.tile]; }
};

// For rows, coordinates, and whatever the copy engine cannot reach.
template <Config C, class Input>
struct DirectReader : Reader {
  static constexpr bool kChecksEdges = true;

  Input input;

  auto read(const Patch<C>& patch, Place place, u8*) const { return input.template load<2>(patch.site(place)); }
};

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
