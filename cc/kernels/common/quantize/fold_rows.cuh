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
  constexpr u32 kFirstNotFinite = E.mantissa_bits == 3 ? 0x7f : 0x7c;
  constexpr int kTarget = kE4m3.max_exponent - (E.mantissa_bits == kE4m3.mantissa_bits);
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

  // Find the highest and the lowest row scale, as E8M0 bytes, that any block would choose. The highest is the row's
  // scale, and is NaN if any block is not finite.
  float highest = 1, lowest = 512;
  for_each_vector([&](int, const Codes& vector, int byte) {
    const u32 largest = largest_of_block(vector);
    const float own = byte + binade_of<E>(largest) - kTarget;
    if (largest > 0) {
      highest = max_or_nan(highest, own);
      lowest = fminf(lowest, own);
    }
    if (largest >= kFirstNotFinite || byte == 0xff) highest = from_bits(kNanBits);
  });
  highest = min_or_nan(max_of_block<kThreads>(highest), 254 + (E.max_exponent > kE4m3.max_exponent));
  const bool is_deep = __syncthreads_or(lowest - highest + kTarget < kLeastFoldedBinade);
  if (threadIdx.x == 0) {
    row_scales[row] = highest == highest ? from_bits(u32(highest) << 23 | is_deep * kSignBit) : highest;
  }

  // Fold the row, or write its blocks' own scales if it is deep.
  u8* own_scales =
      block_scales + u64(blockIdx.x / rows.count) * rows.folded_blocks * rows.count + blockIdx.x % rows.count;
  for_each_vector([&](int i, Codes vector, int byte) {
    int shift = byte - int(highest);
    if (is_deep) {
      const OwnScale<E> own(largest_of_block(vector), byte);
      if (i < 2 * rows.folded_blocks) own_scales[u64(i / 2) * rows.count] = own.byte;
      shift = own.shift;
    }
    const Fold<E> fold(shift);
    static_for<4>([&](int j) { vector[j] = fold(vector[j]); });
    if (i < 2 * rows.folded_blocks) store_vector(folded + 32 * row * rows.folded_blocks + 16 * i, vector);
  });
}

}  // namespace jbs
