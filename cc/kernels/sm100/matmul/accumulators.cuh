// This file is the pipeline of accumulator tiles between the leader's MMA warp and the epilogue warps of the cluster.
//
// - The MMA warp waits on the leader's `empty`. Its commit then completes `full` in each CTA.
// - Each epilogue warp waits on its own CTA's `full`, and arrives on the leader's `empty` when it has read its
//   accumulators.
#pragma once

#include "common/pipeline/tma_pipeline.cuh"
#include "sm100/cluster.cuh"
#include "sm100/tensor_memory.cuh"

namespace jbs::sm100 {

template <Config C>
struct Accumulators {
  using Pipeline = sm90::TmaPipeline<AccumulatorTile, C.accumulators, C.blocks()>;
  using Barriers = typename Pipeline::Barriers;

  struct Producer {
    TensorMemory<C> memory;
    Barriers& barriers;
    typename Pipeline::Cursor cursor{0, 1};

    // Waits for a free accumulator tile, calls `start_mmas` on it, and commits those MMAs to the epilogue.
    __forceinline__ void produce(auto start_mmas) {
      barriers.empty[cursor.stage].wait(cursor.parity);
      fence_after_sync();
      start_mmas(memory.accumulator(cursor.stage));
      TensorCore<C.blocks()>::commit(barriers.full[cursor.stage]);
      cursor.advance();
    }
  };

  struct Consumer {
    TensorMemory<C> memory;
    Barriers& barriers;
    typename Pipeline::Cursor cursor{0, 0};

    AccumulatorTile acquire() {
      barriers.full[cursor.stage].wait(cursor.parity);
      fence_after_sync();
      return memory.accumulator(cursor.stage);
    }

    void release() {
      fence_before_sync();
      Cluster<C.blocks()>::arrive_at_leader(barriers.empty[cursor.stage]);
      cursor.advance();
    }
  };
};

// Waits until the consumers have released every stage of a producer's pipeline. A CTA must not exit while arrivals are
// still on their way to it.
template <int kStages>
inline void wait_until_empty(auto& producer) {
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) {
    producer.barriers.empty[producer.cursor.stage].wait(producer.cursor.parity);
    producer.cursor.advance();
  }
}

}  // namespace jbs::sm100
