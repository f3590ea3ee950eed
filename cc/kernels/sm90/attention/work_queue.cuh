// A `WorkQueue` hands a persistent CTA its work tiles, which all of its warps must take in the same order.
//
// Where the lengths are alike, each warp can work out a fixed share for itself. In a ragged step they are not, so a CTA
// takes the next work tile when it is ready for one, and the entries come longest first. The producer's first warp
// takes it from a counter, and announces it to all the warps through a pipeline.
#pragma once

#include "common/attention/scheduler.cuh"
#include "common/pipeline/tma_pipeline.cuh"
#include "common/ptx/warpgroup.cuh"

namespace jbs::attention {

struct WorkQueue {
  using Announcements = sm90::TmaPipeline<u32, 2, 1>;

  Announcements::Stages stages;
  Announcements::Barriers barriers;

  // Calls `visit` with each of this CTA's work tiles. Exactly one warp `is_leader`.
  template <bool kAreAligned, auto C, Features F, class Bias, bool kIsRecompute>
  __forceinline__ void for_each(const Scheduler<C, F, Bias, kIsRecompute>& scheduler, bool is_leader, auto visit) {
    if constexpr (!F.is_ragged) {
      scheduler.template for_each<kAreAligned>(visit);
    } else {
      Announcements::Consumer announced{stages, barriers};
      for (u32 index = blockIdx.x; scheduler.exists(index);) {
        visit(scheduler.template work<kAreAligned>(index));
        if (is_leader) announce(*scheduler.problem.entries, announced.cursor);
        index = uniform(announced.acquire());
        announced.release_current();
      }
    }
  }

 private:
  // Takes the next work tile, and puts it in the stage after `cursor`.
  __forceinline__ void announce(const Entries& entries, Announcements::Cursor cursor) {
    cursor.advance();
    const bool takes = threadIdx.x % 32 == 0;
    const u32 index = takes ? gridDim.x + atomicAdd(&entries.taken, 1) : 0;
    Announcements::Producer{stages, barriers, {cursor.stage, cursor.parity ^ 1}}.put(takes, index);
  }
};

}  // namespace jbs::attention
