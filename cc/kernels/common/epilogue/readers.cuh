// A *reader* brings one of an epilogue's operands to the threads that hold the matching accumulators.
#pragma once

#include "common/epilogue/subtile.cuh"

namespace jbs::matmul {

// `Reader` is the base of all readers, with empty defaults for their hooks. Each also defines
// `read(subtile, place, staged)`, which returns the operand for a thread's two columns at `place`.
struct Reader {
  static constexpr bool kChecksEdges = false;
  static constexpr int kStagedBytes = 0;  // the bytes that it takes of a pipeline stage

  // The producer, where a kernel has one, calls these three hooks.
  void prefetch() const {}
  void produce(const Problem&) {}  // after the loads of each tile's mainloop
  void stage(u8*, auto&, const Work&, int) const {}
  // Every consumer calls these two: the first before the mainloop, and the second after it.
  void open(const auto&) {}
  void begin() {}
};

// `kRoom<R>` is the space that reader R takes in a stage. It is rounded up because swizzles repeat every 1024 bytes.
template <class R>
constexpr int kRoom = round_up(R::kStagedBytes, 1024);

// A `HeldReader` holds an operand that does not vary along M in registers while the mainloop runs.
template <Tiling C, class Input>
struct HeldReader : Reader {
  Input input;
  decltype(input.template load<2>({})) held[C.wg_n_tiles];

  void open(const Subtile<C>& subtile) {
    static_for<C.wg_n_tiles>([&](int tile) { held[tile] = input.template load<2>(subtile.first_row_site(tile)); });
  }
  auto read(const Subtile<C>&, Place place, u8*) const { return held[place.tile]; }
};

// A `DirectReader` reads an operand from global memory where it is used. It serves operands that vary along M and are
// not staged, and coordinates.
template <Tiling C, class Input>
struct DirectReader : Reader {
  static constexpr bool kChecksEdges = true;

  Input input;

  auto read(const Subtile<C>& subtile, Place place, u8*) const { return input.template load<2>(subtile.site(place)); }
};

}  // namespace jbs::matmul
