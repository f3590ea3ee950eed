// This file wraps every tcgen05 instruction that the kernel uses. Tests replace it with a simulator.
//
// A whole warp calls each wrapper. Where the instruction takes one thread, the wrapper elects it, and always gets the
// same one. That matters because a commit covers only its own thread's work.
#pragma once

#include "common/ptx/mbarrier_cluster.cuh"

namespace jbs::sm100 {

// A `Kind` is the kind of a block-scaled MMA: any two MX formats, two MXFP4 operands, or two NVFP4 operands.
enum class Kind { kMxf8f6f4, kMxf4, kNvf4 };

// A `TensorCore` has the instructions of a `cta_group` of one CTA, or of a pair. A kernel must not mix the two sizes.
template <int kCtas>
struct TensorCore {
  // The same warp of each CTA calls these three functions.
  static void allocate(u32& address_in_shared, int columns) {
    asm volatile("tcgen05.alloc.cta_group::%0.sync.aligned.shared::cta.b32 [%1], %2;" ::"n"(kCtas),
                 "r"(shared_address(&address_in_shared)), "r"(columns)
                 : "memory");
  }
  static void stop_allocating() {
    asm volatile("tcgen05.relinquish_alloc_permit.cta_group::%0.sync.aligned;" ::"n"(kCtas) : "memory");
  }
  static void deallocate(u32 address, int columns) {
    asm volatile("tcgen05.dealloc.cta_group::%0.sync.aligned.b32 %1, %2;" ::"n"(kCtas), "r"(address), "r"(columns)
                 : "memory");
  }

  // The leader issues the remaining instructions for both CTAs, whose memories they reach at the same addresses.

  // Copies 32 rows of 16 bytes from shared memory to four columns in each quarter of tensor memory's lanes.
  static void copy_to_each_quarter(u32 to, u64 from) {
    if (!sm90::elect_one()) return;
    asm volatile("tcgen05.cp.cta_group::%0.32x128b.warpx4 [%1], %2;" ::"n"(kCtas), "r"(to), "l"(from) : "memory");
  }

  // Starts an MMA of the matrices that the descriptors `a` and `b` name. Unless it `accumulates`, it overwrites `acc`.
  template <Kind kKind>
  static void multiply(u32 acc, u64 a, u64 b, u32 instruction, u32 a_scales, u32 b_scales, bool accumulates) {
    if (!sm90::elect_one()) return;
#define JBS_MMA(kind)                                                                                          \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %7, 0; tcgen05.mma.cta_group::%0.kind::" kind                    \
               " [%1], %2, %3, %4, [%5], [%6], p;}" ::"n"(kCtas),                                              \
               "r"(acc), "l"(a), "l"(b), "r"(instruction), "r"(a_scales), "r"(b_scales), "r"(int(accumulates)) \
               : "memory")
    if constexpr (kKind == Kind::kMxf8f6f4) JBS_MMA("mxf8f6f4.block_scale.block32");
    if constexpr (kKind == Kind::kMxf4) JBS_MMA("mxf4.block_scale.block32");
    if constexpr (kKind == Kind::kNvf4) JBS_MMA("mxf4nvf4.block_scale.block16");
#undef JBS_MMA
  }

  // Arrives on `barrier` in every CTA of the group, once all copies and MMAs issued so far are done.
  static void commit(sm90::Barrier& barrier) {
    if (!sm90::elect_one()) return;
    if constexpr (kCtas == 1) {
      asm volatile(
          "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(shared_address(&barrier))
          : "memory");
    } else {
      asm volatile(
          "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;" ::"r"(
              shared_address(&barrier)),
          "h"(u16(0b11))
          : "memory");
    }
  }
};

// Starts a load of 16 lanes by 8 columns of tensor memory, which `wait_for_loads` completes.
// Thread t gets columns 2 (t % 4) and the next, of lane t / 4 and then of lane t / 4 + 8.
// Warp w can reach only the 32 lanes that start at 32 (w % 4).
inline Vector<float, 4> load_16_lanes_by_8(u32 address) {
  Vector<float, 4> cells;
  asm volatile("tcgen05.ld.sync.aligned.16x256b.x1.b32 {%0, %1, %2, %3}, [%4];"
               : "=f"(cells[0]), "=f"(cells[1]), "=f"(cells[2]), "=f"(cells[3])
               : "r"(address)
               : "memory");
  return cells;
}
inline void wait_for_loads() { asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory"); }

// These fences go around a barrier, which alone does not order tcgen05 instructions between threads.
inline void fence_before_sync() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
inline void fence_after_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

}  // namespace jbs::sm100
