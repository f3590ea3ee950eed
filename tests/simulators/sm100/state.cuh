// This file holds the state of each simulated SM, and checks the rules that tie barriers to tcgen05's fences.
//
// The simulator is written from the PTX ISA's chapters on tcgen05 and on tensor copies. It runs on any *machine* that
// has defined `fail` and `shared_memory` before this file: hopper.cuh or cpu/machine.cuh.
#pragma once

namespace jbs::simulator {

constexpr int kSms = 6, kLanes = 128, kColumns = 512;

inline void require(bool condition, const char* rule) {
  if (!condition) fail(rule);
}

// A `MapPlan` is the launcher's description of a tensor map, word for word.
struct MapPlan {
  int buffer, start, element_bits, rank, sizes[5], strides[5], box[5];
};
template <int kCount>
struct MapPlans {
  MapPlan each[kCount];
};

// A `Map` ties the address by which a kernel names a tensor map to that map's data and plan.
struct Map {
  const void* handle;
  const u8* data;
  MapPlan plan;
};

// An `Operation` is a copy or an MMA that no commit has yet followed.
struct Operation {
  enum Kind { kCopy, kMxf8f6f4, kMxf4, kMxf4nvf4Block16 } kind;
  u32 to;
  u64 a, b;
  u32 instruction, a_scales, b_scales;
  bool accumulates;
};

// A `ThreadState` records what a thread still owes: a fence after a wait, a wait for its loads, or a fence after them.
struct ThreadState {
  bool has_waited, is_loading, has_loaded;
};

struct alignas(128) Sm {
  u32 cells[kColumns][kLanes];
  double b[256][64];  // scratch space for one MMA's B operand, multiplied by its scales
  int first_column, columns, allocating_warp, group;
  bool has_relinquished;
  Operation queue[32];
  int queued;
  Map maps[4];
  ThreadState threads[1024];
};

__device__ Sm sms[kSms];

inline Sm& sm() { return sms[blockIdx.x]; }
inline ThreadState& thread() { return sm().threads[threadIdx.x]; }
inline int lane() { return threadIdx.x % 32; }

inline void after_wait() { thread().has_waited = true; }

inline void before_arrival() {
  require(!thread().is_loading, "an arrival before tcgen05.wait::ld");
  require(!thread().has_loaded, "an arrival after tcgen05.ld with no fence::before_thread_sync");
}

inline void before_issue() { require(!thread().has_waited, "tcgen05 after a wait with no fence::after_thread_sync"); }

// Resets this CTA's SM and registers the tensor maps. Every thread calls it before the kernel's body.
template <int kCount>
inline void enter(const auto& handles, const MapPlans<kCount>& plans, const void* const* buffers) {
  require(blockIdx.x < kSms, "more blocks than SMs");
  thread() = {};
  if (threadIdx.x == 0) {
    sm().columns = sm().queued = sm().group = 0;
    sm().has_relinquished = false;
    for (int i = 0; i < 4; ++i) {
      const MapPlan& plan = plans.each[i % kCount];
      sm().maps[i] = {&handles[i % kCount], static_cast<const u8*>(buffers[plan.buffer]) + plan.start, plan};
    }
  }
  __threadfence();
  __syncthreads();
}

inline void leave() {
  __syncthreads();
  require(sm().columns == 0, "a block leaves with tensor memory allocated");
}

}  // namespace jbs::simulator
