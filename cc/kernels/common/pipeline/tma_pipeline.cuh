// A ring of shared-memory stages between the producer warp and the consumer warps.
//
// The producer waits on a stage's `empty` barrier and starts copies that complete its `full` barrier.
// Consumers wait on `full`, and each warp arrives on `empty` when it is done with the stage. Where
// `kBlocks` of a cluster copy into each other, it arrives in all of them.
#pragma once

#include "common/ptx/mbarrier_cluster.cuh"

namespace jbs::sm90 {

// With `kLanesCopy`, each lane of the producer may make small copies of its own, and so arrives too.
template <class Payload, int kStages, int kBlocks, bool kLanesCopy = false>
struct TmaPipeline {
  struct Stages {
    Payload payloads[kStages];
  };

  struct Barriers {
    Barrier full[kStages], empty[kStages];

    void init(int consumer_warps, int producer_warps = 1) {
#pragma unroll
      for (int stage = 0; stage < kStages; ++stage) {
        full[stage].init(producer_warps + 32 * kLanesCopy);
        empty[stage].init(consumer_warps * kBlocks);
      }
    }
  };

  struct Cursor {
    int stage;
    u32 parity;

    void advance(int steps = 1) {
      if ((stage += steps) == kStages) stage = 0, parity ^= 1;
    }
  };

  struct Producer {
    Stages& stages;
    Barriers& barriers;
    Cursor cursor{0, 1};  // a fresh barrier passes a wait for odd parity, so the ring starts empty

    // One thread runs `start_copies(payload, barrier)`, which must bring exactly `bytes` into this block. Before
    // that, the whole warp runs any `start_small_copies`.
    __forceinline__ void produce(int bytes, auto start_copies, auto... start_small_copies) {
      Payload& payload = stages.payloads[cursor.stage];
      Barrier& full = barriers.full[cursor.stage];
      barriers.empty[cursor.stage].wait(cursor.parity);
      (start_small_copies(payload), ...);
      if constexpr (kLanesCopy) full.arrive_after_copies();
      if (elect_one()) full.arrive_expecting(bytes), start_copies(payload, full);
      cursor.advance();
    }

    // Or else each of the producer's warps runs `write_own(payload)`.
    __forceinline__ void write(auto write_own) {
      barriers.empty[cursor.stage].wait(cursor.parity);
      write_own(stages.payloads[cursor.stage]);
      fence_async_proxy();
      __syncwarp();
      barriers.full[cursor.stage].arrive_if(threadIdx.x % 32 == 0);
      cursor.advance();
    }

    // Or the one lane that `has_it` writes the payload.
    void put(bool has_it, const Payload& payload) {
      barriers.empty[cursor.stage].wait(cursor.parity);
      __syncwarp();
      if (has_it) stages.payloads[cursor.stage] = payload;
      barriers.full[cursor.stage].arrive_if(has_it);
      cursor.advance();
    }
  };

  // MMAs go on reading a stage after the loop has moved to the next, so releasing is a step of its own.
  struct Consumer {
    Stages& stages;
    Barriers& barriers;
    Cursor cursor{kStages - 1, 1};
    int previous = 0;

    // Unless it `advances`, it gives the current stage again, which spares a loop's last turn a branch.
    const Payload& acquire(bool advances = true) {
      previous = cursor.stage;
      cursor.advance(advances);
      barriers.full[cursor.stage].wait(cursor.parity);
      return stages.payloads[cursor.stage];
    }

    void release_previous(bool exists) {
      static_assert(kStages >= 2, "the consumer holds a stage while it waits for the next");
      release(previous, exists);
    }
    void release_current(bool is_done = true) { release(cursor.stage, is_done); }

    void release(int stage, bool exists) {
      __syncwarp();  // one lane speaks for the reads of all
      const bool arrives = exists && threadIdx.x % 32 < kBlocks;
      Barrier& empty = barriers.empty[stage];
      kBlocks == 1 ? empty.arrive_if(arrives) : empty.arrive_in_if(arrives, threadIdx.x % kBlocks);
    }
  };
};

}  // namespace jbs::sm90
