// This kernel folds MXFP8 activations into E4M3 under one power of two for each row (common/format/fold_scales.cuh). A
// deep row gets a scale for each block instead.
//
// A CTA takes one row and reads it twice: once to find its range, and once to fold it.
#pragma once

#include "common/format/fold_scales.cuh"

namespace jbs {

struct FoldedRows {
  int count;                  // rows in a matrix
  int blocks, folded_blocks;  // blocks of 32 codes in a row, given and written; the padding is zeros
};

template <Encoding E, int kThreads>
__forceinline__ void fold_row(const u8* data, const u8* scales, u8* folded, float* row_scales, u8* block_scales,
                              FoldedRows rows) {
  using Codes = Vector<u32, 4>;
  const u64 row = blockIdx.x;

  // This calls `visit(index, codes, scale_byte)` for each 16 codes of the row. Whole warps call it, with zeros past the
  // end, and two adjacent lanes share a block.
  const auto for_each_vector = [&](auto visit) __attribute__((always_inline)) {
#pragma unroll 1
    for (int first = threadIdx.x; first - threadIdx.x % 32 < 2 * rows.folded_blocks; first += 4 * kThreads) {
      Codes vectors[4] = {};
      int bytes[4] = {};
      static_for<4>([&](int n) {
        if (const int i = first + n * kThreads; i < 2 * rows.blocks) {
          vectors[n] = load_vector<Codes>(data + 32 * row * rows.blocks + 16 * i);
          bytes[n] = scales[row * rows.blocks + i / 2];
        }
      });
      static_for<4>([&](int n) {
        if (const int i = first + n * kThreads; i - threadIdx.x % 32 < 2 * rows.folded_blocks) {
          visit(i, vectors[n], bytes[n]);
        }
      });
    }
  };
  const auto largest_of_block = [](const Codes& vector) {
    const u32 own = largest_code(vector);
    return max(own, __shfl_xor_sync(~0u, own, 1));
  };

  // Find the range of the row's scales.
  FoldRange<E> range;
  for_each_vector([&](int, const Codes& vector, int byte) { range.include({largest_of_block(vector), byte}); });
  __shared__ u32 of_warps[kThreads / 32];
  of_warps[threadIdx.x / 32] =
      __reduce_max_sync(~0u, range.halves & 0xffff0000) | __reduce_max_sync(~0u, range.halves & 0xffff);
  __syncthreads();
  for (const u32 halves : of_warps) range.halves = max_u16x2(range.halves, halves);
  if (threadIdx.x == 0) row_scales[row] = range.row_scale();

  // Fold the row, or write its blocks' own scales if it is deep.
  u8* own_scales =
      block_scales + u64(blockIdx.x / rows.count) * rows.folded_blocks * rows.count + blockIdx.x % rows.count;
  for_each_vector([&](int i, Codes vector, int byte) {
    const int own_byte = range.fold(vector, OwnScale<E>::kShifts ? largest_of_block(vector) : 0, byte);
    if (range.is_deep() && i < 2 * rows.folded_blocks) own_scales[u64(i / 2) * rows.count] = own_byte;
    if (i < 2 * rows.folded_blocks) store_vector(folded + 32 * row * rows.folded_blocks + 16 * i, vector);
  });
}

}  // namespace jbs
