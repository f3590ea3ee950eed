// This file stands in for cc/kernels/sm120/instructions.cuh, and simulates the block-scaled `mma.sync` in ordinary
// instructions. An element whose padding bits are not zero reads as NaN.
#pragma once

#include "sm120/fragments.cuh"
#include "sm120/kinds.cuh"

namespace simulator {

using jbs::u32;
using jbs::sm120::Element;
using jbs::sm120::Kind;

inline float not_a_number() { return __int_as_float(0x7fffffff); }

inline float minifloat(u32 code, int exponent_bits, int mantissa_bits) {
  const int exponent = code >> mantissa_bits & ((1 << exponent_bits) - 1), bias = (1 << (exponent_bits - 1)) - 1;
  const u32 significand = (code & ((1 << mantissa_bits) - 1)) | (exponent > 0) << mantissa_bits;
  const float magnitude = ldexpf(significand, max(exponent, 1) - bias - mantissa_bits);
  return code >> (exponent_bits + mantissa_bits) & 1 ? -magnitude : magnitude;
}

inline float value_of_byte(Element element, u32 byte) {
  switch (element) {
    case Element::e2m1:
      return byte & 0xc3 ? not_a_number() : minifloat(byte >> 2, 2, 1);
    case Element::e2m3:
      return byte & 0xc0 ? not_a_number() : minifloat(byte, 2, 3);
    case Element::e3m2:
      return byte & 0xc0 ? not_a_number() : minifloat(byte, 3, 2);
    case Element::e4m3:
      return (byte & 0x7f) == 0x7f ? not_a_number() : minifloat(byte, 4, 3);
    default:
      if ((byte & 0x7c) != 0x7c) return minifloat(byte, 5, 2);
      return byte & 3 ? not_a_number() : __int_as_float(0x7f800000 | (byte & 0x80) << 24);
  }
}

inline double scale(Kind kind, u32 bytes, int block) {
  const u32 byte = bytes >> 8 * block & 0xff;
  if (kind == Kind::kNvfp4) return byte & 0x80 ? not_a_number() : value_of_byte(Element::e4m3, byte);
  return byte == 0xff ? not_a_number() : ldexp(1.0, int(byte) - 127);
}

// Returns this lane's four results. Each lane looks through the whole warp's registers for the two rows and the two
// columns that they need.
template <Kind kKind, Element kA, Element kB>
__noinline__ float4 multiply(float4 c, uint4 a, uint2 b, u32 a_scales, u32 b_scales) {
  constexpr int kMmaK = kKind == Kind::kBytes ? 32 : 64, kBlock = kKind == Kind::kNvfp4 ? 16 : 32;
  constexpr int kBits = 256 / kMmaK, kPerWord = 32 / kBits;
  const auto value = [](Element element, u32 word, int i) {
    const u32 code = word >> i % kPerWord * kBits & ((1 << kBits) - 1);
    return kBits == 4 ? minifloat(code, 2, 1) : value_of_byte(element, code);
  };
  const auto from = [](u32 word, int lane) { return __shfl_sync(~0u, word, lane); };
  const int own = threadIdx.x % 32;
  const At first = c_element(own, 0), last = c_element(own, 3);

  // Gather the rows and columns.
  float rows[2][kMmaK], columns[2][kMmaK];
#pragma unroll 1
  for (int lane = 0; lane < 32; ++lane) {
    const u32 a_words[] = {from(a.x, lane), from(a.y, lane), from(a.z, lane), from(a.w, lane)};
    const u32 b_words[] = {from(b.x, lane), from(b.y, lane)};
#pragma unroll 1
    for (int i = 0; i < 4 * kPerWord; ++i) {
      const At at = a_element<kMmaK>(lane, i), in_b = b_element<kMmaK>(lane, i);
      if (at.row == first.row || at.row == last.row) {
        rows[at.row == last.row][at.column] = value(kA, a_words[i / kPerWord], i);
      }
      if (i < 2 * kPerWord && (in_b.column == first.column || in_b.column == last.column)) {
        columns[in_b.column == last.column][in_b.row] = value(kB, b_words[i / kPerWord], i);
      }
    }
  }

  // Scale them and accumulate, in float64.
  float d[] = {c.x, c.y, c.z, c.w};
#pragma unroll 1
  for (int i = 0; i < 4; ++i) {
    const At at = c_element(own, i);
    const u32 row_scales = from(a_scales, lane_with_a_scales(at.row));
    const u32 column_scales = from(b_scales, lane_with_b_scales(at.column));
    double sum = d[i];
#pragma unroll 1
    for (int k = 0; k < kMmaK; ++k) {
      sum += rows[at.row == last.row][k] * scale(kKind, row_scales, k / kBlock) *
             (columns[at.column == last.column][k] * scale(kKind, column_scales, k / kBlock));
    }
    d[i] = sum;
  }
  return {d[0], d[1], d[2], d[3]};
}

}  // namespace simulator

namespace jbs::sm120 {

template <Kind kKind, Element kRows, Element kColumns>
inline void scaled_mma(float* acc, const Vector<u32, 4>& a, const Pair<u32>& b, u32 a_scales, u32 b_scales) {
  const float4 d = simulator::multiply<kKind, kRows, kColumns>(
      {acc[0], acc[1], acc[2], acc[3]}, {a[0], a[1], a[2], a[3]}, {b[0], b[1]}, a_scales, b_scales);
  acc[0] = d.x;
  acc[1] = d.y;
  acc[2] = d.z;
  acc[3] = d.w;
}

}  // namespace jbs::sm120
