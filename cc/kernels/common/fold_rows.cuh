// Turns MXFP8 activations into E4M3 under one power of two for each row. A block takes a row, twice: to find its
// largest value, and to fold it.
#pragma once

#include "common/fold.cuh"

namespace jbs {

struct FoldedRows {
  int blocks, folded_blocks;  // of 32 codes in a row; the result is padded with zeros
};

template <Encoding E, int kThreads>
__forceinline__ void fold_row(const u8* data, const u8* scales, u8* folded, float* row_scales, FoldedRows rows) {
  using Piece = Vector<u32, 4>;
  constexpr u32 kFirstNotFinite = E.mantissa_bits == 3 ? 0x7f : 0x7c;
  constexpr int kTarget = kE4m3.max_exponent - (E.mantissa_bits == kE4m3.mantissa_bits);
  const u64 row = blockIdx.x;
  const auto piece_at = [&](int i) { return load_vector<Piece>(data + 32 * row * rows.blocks + 16 * i); };
  const auto scale_at = [&](int i) { return int(scales[row * rows.blocks + i / 2]); };

  float top = 1;  // the row's scale as an E8M0 byte, or NaN
#pragma unroll 4
  for (int i = threadIdx.x; i < 2 * rows.blocks; i += kThreads) {
    const Piece piece = piece_at(i);
    u32 halves = 0;  // the top byte of each half decides a comparison of halves
    static_for<4>(
        [&](int j) { halves = max_u16x2(max_u16x2(halves, piece[j] & 0x7f7f7f7f), piece[j] << 8 & 0x7f7f7f7f); });
    const u32 largest = max(halves >> 24, halves >> 8 & 0xff);
    const int byte = scale_at(i), binade = max(int(largest >> E.mantissa_bits), 1) - 1 + E.min_exponent;
    if (largest > 0) top = max_or_nan(top, byte + binade - kTarget);
    if (largest >= kFirstNotFinite || byte == 0xff) top = from_bits(kNanBits);
  }
  top = min_or_nan(max_of_block<kThreads>(top), 254 + (E.max_exponent > kE4m3.max_exponent));
  if (threadIdx.x == 0) row_scales[row] = top == top ? from_bits(u32(top) << 23) : top;

#pragma unroll 4
  for (int i = threadIdx.x; i < 2 * rows.folded_blocks; i += kThreads) {
    Piece piece{};
    if (i < 2 * rows.blocks) {
      const Fold<E> fold(scale_at(i) - int(top));
      piece = piece_at(i);
      static_for<4>([&](int j) { piece[j] = fold(piece[j]); });
    }
    store_vector(folded + 32 * row * rows.folded_blocks + 16 * i, piece);
  }
}

}  // namespace jbs
