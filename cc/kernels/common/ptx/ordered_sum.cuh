// This file wraps the instructions with which CTAs add to one buffer in global memory in a fixed order: TMA's bulk
// stores and additions, and a semaphore that passes the buffer from one CTA to the next.
#pragma once

#include "common/ptx/tma.cuh"

namespace jbs::sm90 {

// Copies contiguous floats from shared memory, or if it `adds`, adds them to those that are there.
inline void store_or_add_floats(bool adds, void* to, const void* from, int bytes) {
  if (adds) {
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
                 "r"(shared_address(from)), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(shared_address(from)),
                 "r"(bytes)
                 : "memory");
  }
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// A `Semaphore` is a word of global memory that orders the bulk stores of threads in different CTAs.
struct Semaphore {
  int value;

  // Waits until another thread has released `expected`. This thread's later bulk stores then follow that one's.
  void acquire(int expected) const {
    for (int seen = ~expected; seen != expected;) {
      asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(this) : "memory");
    }
    asm volatile("fence.proxy.async.global;" ::: "memory");
  }

  // Waits until this thread's bulk stores have been written, and then sets the value.
  void release(int next) {
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    asm volatile("fence.proxy.async.global;" ::: "memory");
    asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(this), "r"(next) : "memory");
  }
};

}  // namespace jbs::sm90
