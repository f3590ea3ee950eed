// This file builds the descriptors that tell a tcgen05 MMA where its operands are, and what their types are.
#pragma once

#include "sm100/matmul/config.cuh"

namespace jbs::sm100 {

// Returns the shared-memory descriptor of a K-major matrix that starts `offset` bytes after `address`. Its rows have
// `kRowBytes`, and are swizzled over that length as TMA leaves them.
template <int kRowBytes>
constexpr u64 matrix_descriptor(u32 address, u32 offset) {
  static_assert(kRowBytes == 16 || kRowBytes == 64 || kRowBytes == 128);
  constexpr u64 kSwizzle = kRowBytes == 128 ? 2 : kRowBytes == 64 ? 4 : 0;
  constexpr u64 kAlongRow = kRowBytes > 16, kToNextEightRows = 8 * kRowBytes / 16, kVersion = 1;
  // The mask drops the CTA's rank in its cluster from the address.
  const u32 low = (address & 0x3ffff) / 16 + (kAlongRow << 16) + offset / 16;
  return low | kToNextEightRows << 32 | kVersion << 46 | kSwizzle << 61;
}

// Returns an element type's code in an instruction descriptor. The 4-bit kinds have only E2M1.
constexpr u32 element_type(Kind kind, Encoding e) {
  if (kind != Kind::kMxf8f6f4) return 1;
  return e.bits == 8 ? 3 - e.mantissa_bits : 6 - e.mantissa_bits;  // E4M3, E5M2; E2M3, E3M2, E2M1
}

// Returns the instruction descriptor of a block-scaled MMA. `mma_m` and `mma_n` are the MMA's own M and N, which are
// the matmul's N and M. Both operands' scales start at byte `scale_byte` of their tensor-memory columns.
constexpr u32 instruction_descriptor(OperandFormats formats, u32 mma_m, u32 mma_n, u32 scale_byte) {
  const Kind kind = formats.kind();
  const u32 a = element_type(kind, formats.weights), b = element_type(kind, formats.activations);
  const u32 has_e8m0_scales = kind != Kind::kNvf4;
  return scale_byte << 4 | a << 7 | b << 10 | mma_n / 8 << 17 | has_e8m0_scales << 23 | mma_m / 128 << 27 |
         scale_byte << 29;
}

}  // namespace jbs::sm100
