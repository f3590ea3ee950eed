// This file wraps the warp-level MMA (`mma.sync`) for 16-bit operands in registers.
#pragma once

#include "common/util/vector.cuh"

namespace jbs {

// Adds the m16n8k16 product of `rows` (operand A) and `columns` (operand B) to `acc`. T is bfloat16 or float16.
template <class T>
inline void mma(Vector<float, 4>& acc, const Vector<u32, 4>& rows, const Pair<u32>& columns) {
#define JBS_MMA(type)                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])               \
      : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "r"(columns[0]), "r"(columns[1]))
  if constexpr (kSame<T, bfloat16>) {
    JBS_MMA("bf16");
  } else {
    JBS_MMA("f16");
  }
#undef JBS_MMA
}

// Transposes an 8 by 8 matrix of 16-bit values across a warp. Before and after, lane l has two values of row l / 4.
inline u32 transposed(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

}  // namespace jbs
