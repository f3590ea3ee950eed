// Steps that a whole warp takes together.
#pragma once

#include "common/util/vector.cuh"

namespace jbs {

// Over the lanes up to this one. It stops at `limit`, which below 2^31 rules out overflow.
inline u32 running_sum(u32 value, u32 limit = ~0u) {
  static_for<5>([&](int level) {
    const u32 earlier = __shfl_up_sync(~0u, value, 1 << level);
    value = min(value + (threadIdx.x % 32 >> level ? earlier : 0), limit);
  });
  return value;
}

// Among `kLanes` neighbouring lanes, which all get the same bits.
template <int kLanes>
inline float sum_of_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// Each of four neighbouring lanes has a row of a 4 by 4 matrix, and gets a column.
template <class T>
inline Vector<T, 4> transposed_in_quad(Vector<T, 4> row) {
  static_for<4>([&](int step) {
    const int distance = 1 << step / 2, low = distance == 1 ? step % 2 * 2 : step % 2;
    const bool is_upper = threadIdx.x & distance;
    const T given = __shfl_xor_sync(~0u, is_upper ? row[low] : row[low + distance], distance);
    row[low] = is_upper ? given : row[low], row[low + distance] = is_upper ? row[low + distance] : given;
  });
  return row;
}

}  // namespace jbs
