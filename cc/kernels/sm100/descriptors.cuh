// The words that tell a tensor core where its operands are, and what they are.
#pragma once

#include "sm100/matmul/config.cuh"

namespace jbs::sm100 {

// Rows of `kRowBytes` along K, swizzled over that length as TMA leaves them. It starts `offset`
// bytes on from `address`.
template <int kRowBytes>
constexpr u64 matrix_descriptor(u32 address, u32 offset) {
  static_assert(kRowBytes == 16 || kRowBytes == 64 || kRowBytes == 128);
  constexpr u64 kSwizzle = kRowBytes == 128 ? 2 : kRowBytes == 64 ? 4 : 0;
  constexpr u64 kAlongRow = kRowBytes > 16, kToNextEightRows = 8 * kRowBytes / 16, kVersion = 1;
  // The mask drops the block's rank in its cluster.
  const u32 low = (address & 0x3ffff) / 16 + (kAlongRow << 16) + offset / 16;
  return low | kToNextEightRows << 32 | kVersion << 46 | kSwizzle << 61;
}

constexpr u32 element_type(Kind kind, Encoding e) {
  if (kind != Kind::kMxf8f6f4) return 1;
  return e.bits == 8 ? 3 - e.mantissa_bits : 6 - e.mantissa_bits;  // E4M3, E5M2; E2M3, E3M2, E2M1
}

// Both operands' scales start at `scale_byte` of their columns.
constexpr u32 instruction_descriptor(OperandFormats formats, u32 mma_m, u32 mma_n, u32 scale_byte) {
  const Kind kind = formats.kind();
  const u32 a = element_type(kind, formats.weights), b = element_type(kind, formats.activations);
  const u32 has_e8m0_scales = kind != Kind::kNvf4;
  return scale_byte << 4 | a << 7 | b << 10 | mma_n / 8 << 17 | has_e8m0_scales << 23 | mma_m / 128 << 27 |
         scale_byte << 29;
}

}  // namespace jbs::sm100
