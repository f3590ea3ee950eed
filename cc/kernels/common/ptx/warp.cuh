// This file holds warp-wide scans, reductions and transposes. All 32 lanes must call each function together.
#pragma once

#include "common/util/vector.cuh"

namespace jbs {

// Returns the inclusive prefix sum of `value` over the lanes, clamped to `limit`. A limit below 2^31 rules out
// overflow.
inline u32 running_sum(u32 value, u32 limit = ~0u) {
  static_for<5>([&](int level) {
    const u32 earlier = __shfl_up_sync(~0u, value, 1 << level);
    value = min(value + (threadIdx.x % 32 >> level ? earlier : 0), limit);
  });
  return value;
}

// Returns the largest `value`, which must not be negative, of the lanes before this one. The first lane gets zero.
inline int earlier_max(int value) {
  static_for<5>([&](int level) { value = max(value, __shfl_up_sync(~0u, value, 1 << level)); });
  const int earlier = __shfl_up_sync(~0u, value, 1);
  return threadIdx.x % 32 == 0 ? 0 : earlier;
}

// Returns the sum over each `kLanes` adjacent lanes, all of which get the same bits.
template <int kLanes>
inline float sum_of_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// Transposes a 4 by 4 matrix across a quad, which is four adjacent lanes: each gives a row and gets a column.
template <class T>
inline Vector<T, 4> transposed_in_quad(Vector<T, 4> row) {
  static_for<4>([&](int step) {
    const int distance = 1 << step / 2, low = distance == 1 ? step % 2 * 2 : step % 2;
    const bool is_upper = threadIdx.x & distance;
    const T given = __shfl_xor_sync(~0u, is_upper ? row[low] : row[low + distance], distance);
    row[low] = is_upper ? given : row[low];
    row[low + distance] = is_upper ? row[low + distance] : given;
  });
  return row;
}

}  // namespace jbs
