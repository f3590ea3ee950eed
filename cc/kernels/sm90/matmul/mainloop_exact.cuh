// What the FP8 mainloops need for an output tile with a deep row, whose MX scales lie too far apart to fold.
//
// Such a tile takes the exact loop, which does what block-scaled tensor cores would: it sums each block of 32 from
// zero, and adds that times the two blocks' own scales. That takes up to ten times as long.
#pragma once

#include "common/format/fold_scales.cuh"
#include "common/ptx/warpgroup.cuh"

namespace jbs::sm90 {

constexpr int kGroupBlocks = 4;  // in a group of 128 of K

// The E8M0 scales of an operand that an earlier kernel has turned into E4M3: [batch, blocks, rows]. Only those of deep
// rows are written.
struct BlockScales {
  struct Shape {
    int rows, blocks;
  };

  const u8* data;
  Shape shape;

  // Past the last block any will do, since the activations are zero there.
  float at(int batch, int row, int block) const {
    return widen(float8_e8m0fnu{data[(u64(batch) * shape.blocks + min(block, shape.blocks - 1)) * shape.rows + row]});
  }
};

// One value for each of an MMA's `kColumns`. A thread needs those of two columns in each eight, and shares the work of
// fetching them with the seven lanes that need the same.
template <int kColumns>
struct ColumnValues {
  static constexpr int kOwn = ceil_div(kColumns, 32);

  float own[kOwn];

  __forceinline__ explicit ColumnValues(auto value_of) {
    u32 lane;  // read anew, or the compiler would keep each value's address in registers from before the loop
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    static_for<kOwn>([&](int i) { own[i] = value_of(32 * i + lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2); });
  }

  // Returns that of this thread's first or `second` column in the eight of `n8`. The whole warp must call it.
  __forceinline__ float at(int n8, int second) const {
    float value;  // the mask keeps the two low bits of the lane
    asm volatile("shfl.sync.idx.b32 %0, %1, %2, 0x031f, -1;"
                 : "=f"(value)
                 : "f"(own[n8 / 4]), "r"(n8 % 4 * 8 + 4 * second));
    return value;
  }
};

}  // namespace jbs::sm90
