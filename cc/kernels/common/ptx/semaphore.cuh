// A `Semaphore` is a word of global memory by which CTAs take turns at a buffer.
//
// One thread may acquire or release it for its whole CTA, if a barrier lies between that and the others' accesses.
#pragma once

namespace jbs {

struct Semaphore {
  int value;

  // Waits until another thread has released `expected`. This thread's later accesses then follow that one's.
  void acquire(int expected) const {
    for (int seen = ~expected; seen != expected;) {
      asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(this) : "memory");
    }
  }

  void release(int next) { asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(this), "r"(next) : "memory"); }
};

}  // namespace jbs
