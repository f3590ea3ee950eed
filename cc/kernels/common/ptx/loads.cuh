// This file holds loads that are issued where they are written, because the compiler cannot move them.
#pragma once

#include "common/ptx/pdl.cuh"
#include "common/util/vector.cuh"

namespace jbs {

// Loads a `Unit` of up to 16 bytes from global memory, zero-extended if it has under four. With `kAreReadOnce` the load
// bypasses L1. Without it, the load stays ahead of any `__syncwarp` that follows. No load is `.nc`, which would let
// ptxas move it above a `pdl_wait`.
template <class Unit, bool kAreReadOnce = false>
inline auto load_now(const void* from) {
  Conditional<sizeof(Unit) < 4, u32, Unit> word;
#define JBS_LOAD(shorts, longs)                                                                    \
  if constexpr (sizeof(Unit) == 1) asm volatile(shorts ".u8 %0, [%1];" : "=r"(word) : "l"(from));  \
  if constexpr (sizeof(Unit) == 2) asm volatile(shorts ".u16 %0, [%1];" : "=r"(word) : "l"(from)); \
  if constexpr (sizeof(Unit) == 4) asm volatile(shorts ".u32 %0, [%1];" : "=r"(word) : "l"(from)); \
  if constexpr (sizeof(Unit) == 8) {                                                               \
    asm volatile(longs ".v2.u32 {%0, %1}, [%2];" : "=r"(word.x), "=r"(word.y) : "l"(from));        \
  }                                                                                                \
  if constexpr (sizeof(Unit) == 16) {                                                              \
    asm volatile(longs ".v4.u32 {%0, %1, %2, %3}, [%4];"                                           \
                 : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)                          \
                 : "l"(from));                                                                     \
  }
  if constexpr (kAreReadOnce) {  // short loads still use L1, since they share their sectors with other loads
    JBS_LOAD("ld.global", "ld.global.L1::no_allocate.L2::128B")
  } else {
    JBS_LOAD("ld.global", "ld.global")
  }
#undef JBS_LOAD
  return word;
}

// Returns a zero that depends on `loaded`. Adding it to a row's index delays the loads of that row until `loaded` has
// arrived. That matters because ptxas makes a warp wait for all its loads together: if the next ones started sooner,
// nothing could be computed while they are in flight. `size` is any size that is not known at compile time.
inline u32 zero_after(const auto& loaded, u32 size) {
  return __builtin_bit_cast(Vector<u32, sizeof(loaded) / 4>, loaded)[0] & size >> 31;
}

inline Vector<u32, 4> load_shared(const Vector<u32, 4>& from) {
  Vector<u32, 4> words;
  asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(u32(__cvta_generic_to_shared(&from))));
  return words;
}

// A `Row` is the row `index + further`. Rows that differ only in a constant `further` share their address arithmetic.
struct Row {
  u32 index;
  int further;

  Row(u32 index, int further = 0) : index(index), further(further) {}
};

// Prefetches a row of `kBytes` into L2, which memory fills 64 bytes at a time.
template <int kBytes>
inline void prefetch_row(const void* rows, u32 row) {
  static_for<ceil_div(kBytes, 64)>(
      [&](int i) { prefetch_to_l2(static_cast<const u8*>(rows) + u64(row) * kBytes + 64 * i); });
}

// Loads run number `run` of a row that has `kRuns` runs of `kBytes` each. The array must have under 2^32 runs, so that
// a thread need not hold a 64-bit address of its own. A constant number of `later_runs` is added at no cost.
template <int kBytes, int kRuns, bool kAreReadOnce>
inline auto load_from_row(const void* rows, Row row, u32 run, int later_runs = 0) {
  using Unit = Word<Vector<u8, kBytes>>;
  const Unit* from;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(from) : "r"(row.index * kRuns + run), "n"(kBytes), "l"(rows));
  from += (row.further * kRuns + later_runs) * (kBytes / sizeof(Unit));
  Vector<u32, ceil_div(kBytes, 4)> words{};
  if constexpr (sizeof(Unit) >= 4) {
    Words<decltype(words)> units;
    static_for<kBytes / sizeof(Unit)>([&](int i) { units[i] = load_now<Unit, kAreReadOnce>(from + i); });
    words = __builtin_bit_cast(decltype(words), units);
  } else {
    static_for<kBytes / sizeof(Unit)>([&](int i) {
      words[i * sizeof(Unit) / 4] |= load_now<Unit, kAreReadOnce>(from + i) << i * sizeof(Unit) % 4 * 8;
    });
  }
  return words;
}

}  // namespace jbs
