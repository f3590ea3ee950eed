// A *square* is 16 rows by 16 channels of an `SmemTile`, which one ldmatrix loads. A slice is 16 channels.
#pragma once

#include "common/attention/smem_tile.cuh"
#include "sm80/instructions.cuh"

namespace jbs::attention {

using namespace sm80;

// Returns a lane's address for ldmatrix: one half of one row of the square at `first_row` and `slice`.
inline SmemAddress square(auto& smem_tile, int first_row, int slice, u32 row, u32 half) {
  const SmemAddress first = smem_tile.atoms[0].vector_at(row, slice % 4 * 2 + half);
  return first + slice / 4 * sizeof(smem_tile.atoms[0]) + first_row * kSwizzleBytes;
}

}  // namespace jbs::attention
