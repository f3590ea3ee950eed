// This file stands in for cc/kernels/sm100/instructions.cuh. Copies and MMAs are queued, and run only when a commit
// follows them.
#pragma once

#include "common/ptx/mbarrier_cluster.cuh"
#include "tensor_core.cuh"

namespace jbs::sm100 {

enum class Kind { kMxf8f6f4, kMxf4, kNvf4 };

template <int kGroup>
struct TensorCore {
  // Allocates the last columns and fills them with NaN, so a kernel can rely on neither their place nor their contents.
  static void allocate(u32& address_in_shared, int columns) {
    using namespace simulator;
    require(columns >= 32 && columns <= kColumns && (columns & columns - 1) == 0, "no such number of columns");
    require(!sm().has_relinquished && sm().columns == 0, "a second allocation");
    for (int i = lane(); i < kColumns * kLanes; i += 32) sm().cells[i / kLanes][i % kLanes] = ~0u;
    by_one_lane([&] {
      sm().columns = columns;
      sm().allocating_warp = threadIdx.x / 32;
      sm().group = kGroup;
      address_in_shared = sm().first_column = kColumns - columns;
    });
  }

  static void stop_allocating() {
    by_one_lane([] { simulator::sm().has_relinquished = true; });
  }

  static void deallocate(u32 address, int columns) {
    using namespace simulator;
    require(address == sm().first_column && columns == sm().columns, "freeing what was not allocated");
    require(threadIdx.x / 32 == sm().allocating_warp && sm().queued == 0, "freeing by another warp, or too soon");
    by_one_lane([] { sm().columns = 0; });
  }

  static void copy_to_each_quarter(u32 to, u64 from) { issue({simulator::Operation::kCopy, to, from}); }

  template <Kind kKind>
  static void multiply(u32 acc, u64 a, u64 b, u32 instruction, u32 a_scales, u32 b_scales, bool accumulates) {
    using simulator::Operation;
    const auto kind = kKind == Kind::kMxf8f6f4 ? Operation::kMxf8f6f4
                      : kKind == Kind::kMxf4   ? Operation::kMxf4
                                               : Operation::kMxf4nvf4Block16;
    issue({kind, acc, a, b, instruction, a_scales, b_scales, accumulates});
  }

  // Runs the queue, and then arrives on `barrier`. Copies go first, since the hardware does not hold them behind
  // earlier MMAs.
  __noinline__ static void commit(sm90::Barrier& barrier) {
    using namespace simulator;
    for (int i = 0; i < sm().queued; ++i) {
      if (sm().queue[i].kind == Operation::kCopy) run_copy(sm().queue[i], kGroup);
    }
    __syncwarp();
    for (int i = 0; i < sm().queued; ++i) {
      if (sm().queue[i].kind != Operation::kCopy) run_mma(sm().queue[i], kGroup);
    }
    by_one_lane([] { sm().queued = 0; });
    kGroup == 1 ? barrier.arrive_if(lane() == 0) : barrier.arrive_in_if(lane() < kGroup, lane() % kGroup);
  }

 private:
  static void by_one_lane(auto change) {
    __threadfence();
    __syncwarp();
    if (simulator::lane() == 0) change();
    __threadfence();
    __syncwarp();
  }

  __noinline__ static void issue(const simulator::Operation& operation) {
    using namespace simulator;
    before_issue();
    require(sm().group == kGroup && own_rank() == 0, "another cta_group, or a pair's second block issuing");
    by_one_lane([&] {
      require(sm().queued < 32, "more operations between commits than are simulated");
      sm().queue[sm().queued++] = operation;
    });
  }
};

// Simulates `tcgen05.ld` with the shape .16x256b.x1.
__noinline__ inline Vector<float, 4> load_16_lanes_by_8(u32 address) {
  using namespace simulator;
  before_issue();
  require(address == __shfl_sync(~0u, address, 0), "a warp's threads load from different addresses");
  const int first_lane = field(address, 16, 31), first_column = columns_at(sm(), address, 8);
  require(first_lane / 32 == threadIdx.x / 32 % 4 && first_lane % 16 == 0, "a warp loads lanes that are not its own");
  thread().is_loading = thread().has_loaded = true;
  Vector<float, 4> registers;
  for (int r = 0; r < 4; ++r) {
    const volatile u32& cell = sm().cells[first_column + lane() % 4 * 2 + r % 2][first_lane + lane() / 4 + r / 2 * 8];
    registers[r] = __builtin_bit_cast(float, u32(cell));
  }
  return registers;
}

inline void wait_for_loads() { simulator::thread().is_loading = false; }
inline void fence_before_sync() { simulator::thread().has_loaded = false; }
inline void fence_after_sync() { simulator::thread().has_waited = false; }

}  // namespace jbs::sm100
