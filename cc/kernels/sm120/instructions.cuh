// This file wraps the block-scaled `mma.sync`. Nothing else in these kernels needs Blackwell, so tests replace this
// file with a simulator.
#pragma once

#include "sm120/kinds.cuh"

namespace jbs::sm120 {

// Multiplies 16 rows by 8 columns over 32 bytes of K, and adds the result to the n8 fragment at `acc`. Each scale block
// of a row or a column is multiplied by its scale.
//
// Four lanes hold the parts of rows r and r + 8 and of column r. The first of them gives the scales of row r and of the
// column, and the second gives those of row r + 8. A word of scales has a byte for each block, from the lowest byte up.
template <Kind kKind, Element kRows, Element kColumns>
inline void scaled_mma(float* acc, const Vector<u32, 4>& rows, const Pair<u32>& columns, u32 row_scales,
                       u32 column_scales) {
#define JBS_MMA(kind, blocks, k, a, b, scale)                                                                         \
  asm("mma.sync.aligned.kind::" #kind ".block_scale.scale_vec::" #blocks "X.m16n8k" #k ".row.col.f32." #a "." #b      \
      ".f32." #scale " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, {%10}, {0, 0}, {%11}, {0, 0};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                                                        \
      : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "r"(columns[0]), "r"(columns[1]), "r"(row_scales),    \
        "r"(column_scales));
#define JBS_PAIR(a, b) \
  if constexpr (kRows == Element::a && kColumns == Element::b) JBS_MMA(mxf8f6f4, 1, 32, a, b, ue8m0)
#define JBS_ROWS(a) JBS_PAIR(a, e2m1) JBS_PAIR(a, e2m3) JBS_PAIR(a, e3m2) JBS_PAIR(a, e4m3) JBS_PAIR(a, e5m2)
  if constexpr (kKind == Kind::kMxfp4) {
    JBS_MMA(mxf4nvf4, 2, 64, e2m1, e2m1, ue8m0)
  } else if constexpr (kKind == Kind::kNvfp4) {
    JBS_MMA(mxf4nvf4, 4, 64, e2m1, e2m1, ue4m3)
  } else {
    JBS_ROWS(e2m1) JBS_ROWS(e2m3) JBS_ROWS(e3m2) JBS_ROWS(e4m3) JBS_ROWS(e5m2)
  }
#undef JBS_ROWS
#undef JBS_PAIR
#undef JBS_MMA
}

}  // namespace jbs::sm120
