// Steps that a whole warp takes together.
#pragma once

#include "common/numerics.cuh"

namespace jbs {

// Over the lanes up to this one. It stops at `limit`, which below 2^31 rules out overflow.
inline u32 running_sum(u32 value, u32 limit = ~0u) {
  static_for<5>([&](int level) {
    const u32 earlier = __shfl_up_sync(~0u, value, 1 << level);
    value = min(value + (threadIdx.x % 32 >> level ? earlier : 0), limit);
  });
  return value;
}

}  // namespace jbs
