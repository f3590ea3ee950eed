// Readers bring an epilogue's operands to the thread that holds the matching sums.
#pragma once

#include "common/epilogue/subtile.cuh"

namespace jbs::matmul {

// The steps that a reader may take, besides `read(subtile, place, staged)`.
struct Reader {
  static constexpr bool kChecksEdges = false;
  static constexpr int kStagedBytes = 0;  // of a pipeline stage

  // In the producer, where a kernel has one.
  void prefetch() const {}
  void stage(u8*, auto&, const Work&, int) const {}
  // In a consumer, before the mainloop.
  void open(const auto&) {}
};

// What a reader takes of a stage. Swizzles repeat every 1024 bytes.
template <class R>
constexpr int kRoom = round_up(R::kStagedBytes, 1024);

// For scalars and columns: they wait in registers while the mainloop runs.
template <Tiling C, class Input>
struct HeldReader : Reader {
  Input input;
  decltype(input.template load<2>({})) held[C.wg_n_tiles];

  void open(const Subtile<C>& subtile) {
    static_for<C.wg_n_tiles>([&](int tile) { held[tile] = input.template load<2>(subtile.first_row_site(tile)); });
  }
  auto read(const Subtile<C>&, Place place, u8*) const { return held[place.tile]; }
};

// For rows, coordinates, and full-size operands that are not staged.
template <Tiling C, class Input>
struct DirectReader : Reader {
  static constexpr bool kChecksEdges = true;

  Input input;

  auto read(const Subtile<C>& subtile, Place place, u8*) const { return input.template load<2>(subtile.site(place)); }
};

}  // namespace jbs::matmul
