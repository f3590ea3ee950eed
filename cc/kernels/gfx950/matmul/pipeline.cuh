// This header is the matmul's multistage pipeline in LDS. There are no producer waves: every wave copies its share of
// each stage, and then multiplies.
//
// Every wave waits on all the others at one barrier for each K tile. Passing it means both that this tile's stage has
// landed, and that every wave has finished reading the previous stage, which can then be refilled. K tiles past the end
// are fetched too, as zeros, so that the number of copies in flight is constant.
#pragma once

#include "gfx950/instructions.cuh"

namespace jbs::gfx950 {

// Calls `use(stage)` for each K tile in order. `fill(stage, k_tile)` must start exactly `kCopies` copies in each wave.
// On return, the stages' memory is free for other uses.
template <int kCopies, class Stage, int kStages>
__forceinline__ void run_pipeline(Stage (&stages)[kStages], int first_k_tile, int end_k_tile, auto fill, auto use) {
  constexpr int kAhead = kStages - 1;
  static_assert(kAhead > 0);

  // Prologue: start filling all but one of the stages.
#pragma unroll
  for (int i = 0; i < kAhead; ++i) fill(stages[i], first_k_tile + i);
  int full = 0, empty = kAhead;
#pragma nounroll
  for (int k_tile = first_k_tile; k_tile < end_k_tile; ++k_tile) {
    // Wait for this K tile's stage, and leave the later stages' copies in flight.
    barrier<(kAhead - 1) * kCopies>();

    // Refill the stage that the previous iteration read.
    fill(stages[empty], k_tile + kAhead);

    // Issue the MFMAs, and advance.
    use(stages[full]);
    empty = full;
    full = full == kAhead ? 0 : full + 1;
  }

  // Drain: wait for the copies past the end, and for every wave's last reads.
  barrier();
}

}  // namespace jbs::gfx950
