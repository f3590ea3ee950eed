// This file wraps `cp.async`, by which one thread copies asynchronously from global to shared memory.
#pragma once

#include "common/format/weight_tile.cuh"

namespace jbs {

// An `SmemAddress` is a shared-memory address to which constant offsets are added. It is opaque to the compiler, which
// would otherwise hoist each sum out of a loop and hold a register for it.
struct SmemAddress {
  u32 address;

  SmemAddress(const void* pointer) : address(shared_address(pointer)) { asm("" : "+r"(address)); }

  SmemAddress operator+(int bytes) const {
    SmemAddress moved = *this;
    moved.address += bytes;
    return moved;
  }
};

// Loads 1, 2, 4 or 16 bytes from shared memory, zero-extended to whole words.
template <int kBytes>
inline auto load_shared(SmemAddress from) {
  Vector<u32, ceil_div(kBytes, 4)> words;
  if constexpr (kBytes == 1) asm volatile("ld.shared.u8 %0, [%1];" : "=r"(words[0]) : "r"(from.address) : "memory");
  if constexpr (kBytes == 2) asm volatile("ld.shared.u16 %0, [%1];" : "=r"(words[0]) : "r"(from.address) : "memory");
  if constexpr (kBytes == 4) asm volatile("ld.shared.u32 %0, [%1];" : "=r"(words[0]) : "r"(from.address) : "memory");
  if constexpr (kBytes == 16) {
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(from.address)
                 : "memory");
  }
  return words;
}

inline void copy_word_if(bool condition, void* to, const void* from) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4;}" ::"r"(shared_address(to)),
      "l"(from), "r"(int(condition))
      : "memory");
}

// Copies 16 bytes if `condition` holds. Unless the source `exists`, the copy writes zeros and `from` may be anything.
inline void copy_vector_if(bool condition, SmemAddress to, const void* from, bool exists = true) {
  asm volatile(
      "{.reg .pred p, absent; setp.ne.u32 p, %2, 0; setp.eq.u32 absent, %3, 0;"
      "@p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent;}" ::"r"(to.address),
      "l"(from), "r"(int(condition)), "r"(int(exists))
      : "memory");
}

// Copies 16 bytes that are read only once. L2 evicts them first, so that they push nothing else out.
inline void copy_vector_once(SmemAddress to, const void* from) {
  asm volatile(
      "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, policy;}" ::"r"(to.address),
      "l"(from)
      : "memory");
}

// Commits this thread's copies since the last commit as one group.
inline void commit_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits until at most `kPending` of this thread's groups are in flight. Other threads see the data only after a barrier
// that follows this wait.
template <int kPending>
inline void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Waits for all of this thread's copies.
inline void wait_for_copies() {
  commit_copy_group();
  wait_for_copy_groups<0>();
}

}  // namespace jbs
