// A ring of stages in LDS, which every wave helps to fill.
//
// One barrier a step says both that this step's stage has landed, and that all have finished with the one before, which
// is then filled again. Steps past the end are filled too, with zeros, so that the copies in flight are always as many.
#pragma once

#include "gfx950/instructions.cuh"

namespace jbs::gfx950 {

// `fill(stage, step)` starts `kCopies` copies in each wave. Afterwards the ring is free for other uses.
template <int kCopies, class Stage, int kStages>
__forceinline__ void run_pipeline(Stage (&ring)[kStages], int first_step, int end_step, auto fill, auto use) {
  constexpr int kAhead = kStages - 1;
  static_assert(kAhead > 0);
#pragma unroll
  for (int i = 0; i < kAhead; ++i) fill(ring[i], first_step + i);
  int full = 0, empty = kAhead;
#pragma nounroll
  for (int step = first_step; step < end_step; ++step) {
    barrier<(kAhead - 1) * kCopies>();
    fill(ring[empty], step + kAhead);
    use(ring[full]);
    empty = full, full = full == kAhead ? 0 : full + 1;
  }
  barrier();
}

}  // namespace jbs::gfx950
