// This file runs a cluster's threads as coroutines on a CPU. A thread runs until it must wait, and then sleeps until
// the byte that it watches changes.
//
// Warps run at speeds that keep changing, and copies land late and in any order, so that a missing wait shows. The seed
// is fixed, so the same kernel always meets the same order.
#pragma once

#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

namespace jbs::cpu {

constexpr int kMaxThreads = 320, kMaxBlocks = 2, kMaxCopies = 256, kStackBytes = 1 << 20;

// A `SyncPoint` is a barrier for a warp, a CTA or a cluster. Its `round` changes when the last thread arrives.
struct SyncPoint {
  int arrivals;
  u8 round;
  u32 values[2][32];
};

struct Block {
  alignas(1024) u8 shared[228 << 10];
  SyncPoint warps[kMaxThreads / 32], barriers[16];
  bool votes[2];
};

struct Thread {
  jmp_buf resume;
  const u8* watched;  // the thread sleeps while this byte equals `unchanged`
  u8 unchanged;
  bool has_started, has_ended;

  bool can_run() const { return !has_ended && !(watched && *watched == unchanged); }
};

// A `Copy` is an asynchronous copy in flight. `from` is either its source, or the tensor map of the box at `at`.
struct Copy {
  void (*land)(const Copy&);
  void *to, *barrier;
  const void* from;
  int3 at;
  int bytes;
  u32 block;
};

inline Block blocks[kMaxBlocks];
inline Thread threads[kMaxBlocks][kMaxThreads];
inline SyncPoint cluster_sync;
inline Copy copies[kMaxCopies];
inline int copies_in_flight, cluster_blocks, block_threads;
inline const char* failure;
inline jmp_buf scheduler;
inline char (*stacks)[kMaxThreads][kStackBytes];
inline void (*kernel)();
inline u32 seed;

inline int rank() { return blockIdx.x % cluster_blocks; }
inline Block& block() { return blocks[rank()]; }
inline Thread& thread() { return threads[rank()][threadIdx.x]; }
inline u32 random_below(u32 limit) { return ((seed = seed * 1664525 + 1013904223) >> 12) % limit; }

[[noreturn]] inline void fail(const char* rule) {
  failure = rule;
  _longjmp(scheduler, 1);
}

inline void sleep_while(const u8& watched, u8 unchanged) {
  if (watched != unchanged) return;
  thread().watched = &watched;
  thread().unchanged = unchanged;
  if (_setjmp(thread().resume) == 0) _longjmp(scheduler, 1);
  thread().watched = nullptr;
}

inline void sync_at(SyncPoint& point, int count) {
  if (++point.arrivals < count) return sleep_while(point.round, point.round);
  point.arrivals = 0;
  ++point.round;
}

// Waits for the whole warp, and returns the `value` of each of its lanes.
inline const u32* gather(u32 value) {
  SyncPoint& warp = block().warps[threadIdx.x / 32];
  u32* values = warp.values[warp.round % 2];
  values[threadIdx.x % 32] = value;
  sync_at(warp, 32);
  return values;
}

inline void start(const Copy& copy) {
  if (copies_in_flight == kMaxCopies) fail("more copies in flight than are simulated");
  copies[copies_in_flight++] = copy;
}

inline void land_a_copy() {
  Copy& chosen = copies[random_below(copies_in_flight)];
  blockIdx.x = chosen.block;
  if (_setjmp(scheduler) == 0) chosen.land(chosen);
  chosen = copies[--copies_in_flight];
}

// Runs the current thread until it sleeps or ends.
inline void run_thread() {
  if (_setjmp(scheduler) != 0) return;
  if (thread().has_started) _longjmp(thread().resume, 1);
  thread().has_started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stacks[rank()][threadIdx.x], .ss_size = kStackBytes};
  const auto run_to_end = [] {
    kernel();
    thread().has_ended = true;
    _longjmp(scheduler, 1);
  };
  makecontext(&context, run_to_end, 0);
  setcontext(&context);
}

inline void run_cluster(u32 first_block) {
  // Reset the cluster, and fill its shared memory with NaN.
  memset(blocks, 0, sizeof(blocks));
  cluster_sync = {};
  copies_in_flight = 0;
  for (Block& each : blocks) memset(each.shared, 0xff, sizeof(each.shared));
  for (auto& cta_threads : threads) {
    for (Thread& each : cta_threads) {
      each.watched = nullptr;
      each.has_started = each.has_ended = false;
    }
  }

  // In each iteration, perhaps land a copy, and run every thread that can run. Slow warps sit out most iterations.
  const int warps = block_threads / 32;
  u32 slow_warps = 0;
  for (int running = cluster_blocks * block_threads, iteration = 0; running > 0 && !failure; ++iteration) {
    if (iteration % 512 == 0) slow_warps = random_below(1 << 20) & random_below(1 << 20);
    bool is_alive = copies_in_flight > 0;
    if (is_alive && random_below(8) == 0) land_a_copy();
    for (int warp = 0; warp < cluster_blocks * warps; ++warp) {
      const bool rests = slow_warps >> warp & 1 && random_below(64) > 0;
      blockIdx.x = first_block + warp / warps;
      Thread* lanes = &threads[warp / warps][warp % warps * 32];
      for (int lane = 0; lane < 32 && !failure; ++lane) {
        if (!lanes[lane].can_run()) continue;
        is_alive = true;
        threadIdx.x = warp % warps * 32 + lane;
        if (rests) break;
        run_thread();
        running -= lanes[lane].has_ended;
      }
    }
    if (!is_alive) failure = "a deadlock";
  }
  if (copies_in_flight > 0 && !failure) failure = "a block leaves while a copy to it is in flight";
}

// Runs a kernel, one cluster after another. It returns the rule that the kernel broke, or null.
inline const char* run_grid(u32 grid, int cluster, int threads_of_block, void (*body)()) {
  const KeepingSubnormals scope;
  gridDim.x = grid;
  cluster_blocks = cluster;
  block_threads = threads_of_block;
  kernel = body;
  failure = nullptr;
  seed = 1;
  stacks = new char[kMaxBlocks][kMaxThreads][kStackBytes];
  for (u32 first = 0; first < grid && !failure; first += cluster) run_cluster(first);
  delete[] stacks;
  return failure;
}

}  // namespace jbs::cpu
