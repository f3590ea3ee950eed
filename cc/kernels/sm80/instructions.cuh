// This file wraps the warp-level tensor-core instructions that the sm80 kernels need beyond common/ptx/mma.cuh.
#pragma once

#include "common/ptx/cp_async.cuh"
#include "common/ptx/mma.cuh"
#include "common/ptx/warpgroup.cuh"

namespace jbs::sm80 {

inline u32 lane() { return threadIdx.x % 32; }

// Loads four 8 by 8 matrices of 16-bit values from shared memory. Lane l gives the address of row l % 8 of matrix l /
// 8. From each matrix it gets two values of row l / 4, or of that column if `kTransposes`.
template <bool kTransposes = false>
inline Vector<u32, 4> load_matrices(SmemAddress row) {
  Vector<u32, 4> words;
#define JBS_LOAD(order)                                                                    \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])            \
               : "r"(row.address)                                                          \
               : "memory")
  if constexpr (kTransposes) {
    JBS_LOAD(".trans");
  } else {
    JBS_LOAD("");
  }
#undef JBS_LOAD
  return words;
}

// Multiplies 16 rows by 8 columns over 32 bytes of K, and adds the result to fragment `n8` of `acc`. The columns are
// the first or the second `half` of the four `matrices`.
template <class T, int kColumns, class Sum>
inline void add_mma(Accumulator<kColumns, Sum>& acc, int n8, const Fragment& rows, const Vector<u32, 4>& matrices,
                    int half) {
  Vector<Sum, 4> own;
  static_for<4>([&](int i) { own[i] = acc.values[4 * n8 + i]; });
  if constexpr (kSame<T, int8>) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
        "%3};"
        : "+r"(own[0]), "+r"(own[1]), "+r"(own[2]), "+r"(own[3])
        : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "r"(matrices[2 * half]), "r"(matrices[2 * half + 1]));
  } else {
    mma<T>(own, rows, {matrices[2 * half], matrices[2 * half + 1]});
  }
  static_for<4>([&](int i) { acc.values[4 * n8 + i] = own[i]; });
}

}  // namespace jbs::sm80
