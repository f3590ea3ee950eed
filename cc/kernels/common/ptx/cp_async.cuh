// One thread's asynchronous copies from global to shared memory.
#pragma once

#include "common/format/weight_tile.cuh"

namespace jbs {

// An address in shared memory, to which constants are added. The compiler cannot see into it, or it would add them to
// a loop's invariants and hold a register for each sum.
struct SmemAddress {
  u32 address;

  SmemAddress(const void* pointer) : address(shared_address(pointer)) { asm("" : "+r"(address)); }

  SmemAddress operator+(int bytes) const {
    SmemAddress moved = *this;
    moved.address += bytes;
    return moved;
  }
};

inline void copy_word_if(bool condition, void* to, const void* from) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4;}" ::"r"(shared_address(to)),
      "l"(from), "r"(int(condition))
      : "memory");
}

// A piece is 16 bytes. Unless it `exists`, zeros are written and `from` may be anything.
inline void copy_vector_if(bool condition, SmemAddress to, const void* from, bool exists = true) {
  asm volatile(
      "{.reg .pred p, absent; setp.ne.u32 p, %2, 0; setp.eq.u32 absent, %3, 0;"
      "@p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent;}" ::"r"(to.address),
      "l"(from), "r"(int(condition)), "r"(int(exists))
      : "memory");
}

// A group is this thread's copies since the last. Other threads see them only after a barrier that follows the wait.
inline void commit_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPending>
inline void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace jbs
