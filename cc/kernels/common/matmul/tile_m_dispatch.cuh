// A tile of a ragged product has anything from one token to all, so it has a mainloop for each of several widths.
#pragma once

#include "common/matmul/config.cuh"

namespace jbs::matmul {

// Has `multiply(Index<width>, narrow_sums)` work out the first tokens' sums, at the width of this index.
template <Tiling C>
__forceinline__ void multiply_narrowed(int index, Accumulator<C.tokens> (&sums)[C.group_tiles], auto multiply) {
  static_for<C.widths()>([&](auto candidate) __attribute__((always_inline)) {
    if (min(u32(index), C.widths() - 1u) != candidate) return;  // tells the compiler that one of them runs
    constexpr int kWidth = C.width(candidate.value);
    Accumulator<kWidth> narrow[C.group_tiles];
    multiply(Index<kWidth>{}, narrow);
    static_for<C.group_tiles>([&](int tile) {
      sums[tile] = {};
      static_for<kWidth / 2>([&](int i) { sums[tile].values[i] = narrow[tile].values[i]; });
    });
  });
}

}  // namespace jbs::matmul
