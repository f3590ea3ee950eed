// Folds MX block scales into E4M3 elements, so that a whole row shares one power of two and 8-bit tensor cores can
// take it. `e4m3_exponent` in jax_blockscale/array/exponents.py picks that power for weights, and bounds the error.
#pragma once

#include "common/codes.cuh"
#include "common/tiles.cuh"

namespace jbs {

// Multiplies codes of six or eight bits by 2^shift, by way of float16, and rounds them to E4M3.
template <Encoding E>
class Fold {
 public:
  explicit Fold(int shift) {
    // Read as E4M3, a six-bit code is smaller by this much.
    if constexpr (E.bits == 6) shift += E.min_exponent + 6;
    second_ = two_to(kIsE5m2 ? shift >> 1 : 0), first_ = two_to(kIsE5m2 ? shift - (shift >> 1) : shift);
  }

  // Four codes, each at the top of a byte.
  u32 operator()(u32 quartet) const {
    if constexpr (E.bits == 6) {
      constexpr u32 kMagnitudes = 0x1f1f1f1f << (3 - E.mantissa_bits);
      quartet = select_bits(kMagnitudes, quartet >> (E.mantissa_bits - 1), quartet & 0x80808080);
    }
    u32 low, high;
    if constexpr (kIsE5m2) {
      low = multiply(permute_bytes(quartet, 0, 0x1404), second_);
      high = multiply(permute_bytes(quartet, 0, 0x3424), second_);
    } else {
      asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high;}"
          : "=r"(low), "=r"(high)
          : "r"(quartet));
    }
    asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f16x2 low, %1; cvt.rn.satfinite.e4m3x2.f16x2 high, %2;"
        "mov.b32 %0, {low, high};}"
        : "=r"(quartet)
        : "r"(multiply(low, first_)), "r"(multiply(high, first_)));
    return quartet;
  }

 private:
  // Its shifts span more powers of two than float16 has, so they take two steps.
  static constexpr bool kIsE5m2 = E.bits == 8 && E.mantissa_bits == 2;

  // Only a block of zeros has a shift above float16's range, and then any finite multiplier will do.
  static u32 two_to(int exponent) {
    u32 pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(from_bits(u32(max(exponent + 127, 0)) << 23)));
    return pair;
  }

  static u32 multiply(u32 a, u32 b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }

  u32 first_, second_;
};

}  // namespace jbs
