// A ring of accumulators between the leader's multiplying warp and the epilogue warps of both blocks.
//
// That warp waits on the leader's `empty`, and its commit completes `full` in each block. Epilogue warps wait on their
// own block's `full`, and arrive on the leader's `empty` when they have read their sums.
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

// Until every stage of a producer's ring is back. A block must not leave while arrivals are on their way to it.
template <int kStages>
inline void wait_until_empty(auto& producer) {
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage, producer.cursor.advance()) {
    producer.barriers.empty[producer.cursor.stage].wait(producer.cursor.parity);
  }
}

}  // namespace jbs::sm100
