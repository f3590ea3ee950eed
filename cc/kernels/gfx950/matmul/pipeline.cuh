// A ring of stages in LDS, which every wave helps to fill.
//
// One barrier a step says both that this step's stage has landed, and that all have finished with the one before, which
// is then filled again. Steps past the end are filled too, with zeros, so that the copies in flight are always as many.
#pragma once

#include "gfx950/instructions.cuh"

namespace jbs::gfx950 {

// `fill(stage, step)` starts `kCopies` copies in each wave. Afterwards the ring is free for other uses.
template <int kCopies, class Stage, int kStages>
__forceinline__ void run_pipeline(Stage (&stages)[kStages], int first_k_tile, int end_k_tile, auto fill, auto use) {
  constexpr int kAhead = kStages - 1;
  static_assert(kAhead > 0);
#pragma unroll
  for (int i = 0; i < kAhead; ++i) fill(stages[i], first_k_tile + i);
  int full = 0, empty = kAhead;
#pragma nounroll
  for (int k_tile = first_k_tile; k_tile < end_k_tile; ++k_tile) {
    barrier<(kAhead - 1) * kCopies>();
    fill(stages[empty], k_tile + kAhead);
    use(stages[full]);
    empty = full;
    full = full == kAhead ? 0 : full + 1;
  }
  barrier();
}

}  // namespace jbs::gfx950
