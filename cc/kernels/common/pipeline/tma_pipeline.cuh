// A `TmaPipeline` is a circular buffer of shared-memory stages between a producer and the consumer warps.
//
// Each stage has two mbarriers, which say who waits on whom:
// - The producer waits on `empty`, and then starts the copies that complete `full`.
// - Consumers wait on `full`, and each consumer warp arrives on `empty` when it has finished with the stage.
//
// Where the `kBlocks` CTAs of a cluster multicast into each other's stages, each consumer warp arrives on `empty` in
// all of them. With `kLanesCopy`, each lane of the producer may make `cp.async` copies of its own, and so arrives on
// `full` too.
#pragma once

#include "common/ptx/mbarrier_cluster.cuh"

namespace jbs::sm90 {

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

  // A `Cursor` is a stage, and the parity of the barrier phase to wait for there.
  struct Cursor {
    int stage;
    u32 parity;

    void advance(int steps = 1) {
      if ((stage += steps) == kStages) {
        stage = 0;
        parity ^= 1;
      }
    }
  };

  struct Producer {
    Stages& stages;
    Barriers& barriers;
    Cursor cursor{0, 1};  // a fresh barrier passes a wait for odd parity, so every stage starts empty
    int preloaded = 0;    // how many of the next stages have had their first copies started

    // Starts some of the copies of the first `count` stages, by `start_copies(stage's index, payload, barrier)` in one
    // thread. `produce` starts the rest, and must count the bytes of both.
    __forceinline__ void preload(int count, auto start_copies) {
      if (elect_one()) {
#pragma unroll 1
        for (int stage = 0; stage < count; ++stage) start_copies(stage, stages.payloads[stage], barriers.full[stage]);
      }
      preloaded = count;
    }
    // Returns whether the next stage was preloaded. It must be called once for each stage.
    bool take_preloaded() { return preloaded > 0 && preloaded--; }

    // Waits until the stage `count` before the next has landed, if it belongs to the same pass through the buffer.
    void limit_in_flight(int count) {
      if (cursor.stage >= count) barriers.full[cursor.stage - count].wait(cursor.parity ^ 1);
    }

    // Fills the next stage by TMA. One thread runs `start_copies(payload, barrier)`, which must bring exactly `bytes`
    // into this CTA. The whole warp then runs any `start_small_copies(payload)`, which take less time to land.
    __forceinline__ void produce(int bytes, auto start_copies, auto... start_small_copies) {
      Payload& payload = stages.payloads[cursor.stage];
      Barrier& full = barriers.full[cursor.stage];
      barriers.empty[cursor.stage].wait(cursor.parity);
      if (elect_one()) {
        full.arrive_expecting(bytes);
        start_copies(payload, full);
      }
      (start_small_copies(payload), ...);
      if constexpr (kLanesCopy) full.arrive_after_copies();
      cursor.advance();
    }

    // Fills the next stage by TMA. Every lane runs `start_copies(payload, barrier)`, and the warp brings `bytes` in
    // all.
    __forceinline__ void produce_by_lanes(int bytes, auto start_copies) {
      const int stage = cursor.stage;
      produce(bytes, [](Payload&, Barrier&) {});
      __syncwarp();
      start_copies(stages.payloads[stage], barriers.full[stage]);
      __syncwarp();
    }

    // Fills the next stage by ordinary stores. Each of the producer's warps runs `write_own(payload)`. With
    // `kAlsoCopies` that may start `cp.async` copies too, and each lane arrives for its own. A fence here would wait
    // for those, so the consumer must then fence.
    template <bool kAlsoCopies = false>
    __forceinline__ void write(auto write_own) {
      barriers.empty[cursor.stage].wait(cursor.parity);
      write_own(stages.payloads[cursor.stage]);
      kAlsoCopies ? barriers.full[cursor.stage].arrive_after_copies() : fence_async_proxy();
      __syncwarp();
      barriers.full[cursor.stage].arrive_if(threadIdx.x % 32 == 0);
      cursor.advance();
    }

    // Fills the next stage with the `payload` of the one lane that `has_it`.
    void put(bool has_it, const Payload& payload) {
      barriers.empty[cursor.stage].wait(cursor.parity);
      __syncwarp();
      if (has_it) stages.payloads[cursor.stage] = payload;
      barriers.full[cursor.stage].arrive_if(has_it);
      cursor.advance();
    }
  };

  // A `Consumer` acquires and releases stages separately, since asynchronous MMAs go on reading a stage after the loop
  // has moved to the next.
  struct Consumer {
    Stages& stages;
    Barriers& barriers;
    Cursor cursor{kStages - 1, 1};
    int previous = 0;

    // Waits for the next stage and returns it. Unless it `advances`, it returns the current stage again, which spares a
    // loop's last iteration a branch.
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
      __syncwarp();  // one lane arrives for the reads of the whole warp
      const bool arrives = exists && threadIdx.x % 32 < kBlocks;
      Barrier& empty = barriers.empty[stage];
      kBlocks == 1 ? empty.arrive_if(arrives) : empty.arrive_in_if(arrives, threadIdx.x % kBlocks);
    }
  };
};

}  // namespace jbs::sm90
