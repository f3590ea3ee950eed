// This file wraps the instructions with which Hopper's CTAs add to one buffer in global memory in a fixed order: TMA's
// bulk stores and additions, and the fences that put those between a semaphore's `acquire` and `release`.
#pragma once

#include "common/ptx/semaphore.cuh"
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

// Acquires a semaphore for this thread's later bulk stores.
inline void acquire_for_bulk_stores(const Semaphore& semaphore, int expected) {
  semaphore.acquire(expected);
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// Waits until this thread's bulk stores have been written, and then releases a semaphore.
inline void release_after_bulk_stores(Semaphore& semaphore, int next) {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  asm volatile("fence.proxy.async.global;" ::: "memory");
  semaphore.release(next);
}

}  // namespace jbs::sm90
