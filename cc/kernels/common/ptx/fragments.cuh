// This file wraps Hopper's instructions on words of two 16-bit floats, of which MMA operands are made.
#pragma once

#include "common/ptx/mbarrier_cluster.cuh"

namespace jbs::sm90 {

// Stores a warp's fragments of an A operand, which are 16 rows of 16 values. Lane l gives the address of eight values:
// those in half `l / 16` of row `l % 16`.
inline void store_fragment(SmemAddress to, const Fragment& fragment) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to.address), "r"(fragment[0]),
               "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
               : "memory");
}

// Stores as `store_fragment` does, but with each of the four 8 by 8 matrices transposed.
inline void store_transposed(SmemAddress to, const Fragment& fragment) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to.address),
               "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
               : "memory");
}

}  // namespace jbs::sm90
