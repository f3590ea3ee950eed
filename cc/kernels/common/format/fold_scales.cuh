// This file *folds* MX block scales into E4M3 elements: it multiplies each block by its scale over the row's. A whole
// row then shares one power of two, and FP8 tensor cores without block scaling can take it. For weights,
// `folded_row_exponent` in jax_blockscale/array/exponents.py picks that power.
//
// Folding rounds a value only where it becomes subnormal, and then by up to 2^-10. A row is *deep* if that could be
// more than 2^-7 of some block's largest value. A deep row is marked by negating its row scale, and its blocks keep
// their own scales.
#pragma once

#include "common/format/codes.cuh"
#include "common/format/weight_tile.cuh"

namespace jbs {

constexpr int kLeastFoldedBinade = -3;  // the lowest binade of a block's largest value, in a row that is not deep

inline bool is_deep(float row_scale) { return row_scale < 0; }
// Returns whether a row's scale is so small that large activations could overflow the accumulators, although the true
// result is in range. Folded weights are near 2^8 whatever their true size.
inline bool is_tiny(float row_scale) { return 0 < row_scale && row_scale < 0x1p-32f; }

// Returns the largest magnitude among some words of 8-bit codes.
template <int kWords>
inline u32 largest_code(const Vector<u32, kWords>& words) {
  u32 halves = 0;  // the top byte of each half decides a comparison of halves
  static_for<kWords>(
      [&](int i) { halves = max_u16x2(max_u16x2(halves, words[i] & 0x7f7f7f7f), words[i] << 8 & 0x7f7f7f7f); });
  return max(halves >> 24, halves >> 8 & 0xff);
}

// Returns the exponent of a code's magnitude. A subnormal code counts as the smallest normal one.
template <Encoding E>
inline int binade_of(u32 magnitude) {
  return max(int(magnitude >> E.mantissa_bits), 1) - 1 + E.min_exponent;
}

// An `OwnScale` says how a block of a deep row becomes E4M3: its codes are multiplied by 2^`shift`, under the E8M0
// scale `byte`. Only E5M2 codes need a shift to fit.
template <Encoding E>
struct OwnScale {
  static constexpr bool kShifts = E.max_exponent > kE4m3.max_exponent;

  int shift, byte;

  OwnScale(u32 largest, int given_byte)
      : shift(kShifts ? min(kE4m3.max_exponent - binade_of<E>(largest), given_byte) : 0),
        byte(min(given_byte - shift, 0xff)) {}
};

// A `Fold` multiplies 6-bit or 8-bit codes by 2^shift, by way of float16, and rounds them to E4M3.
template <Encoding E>
class Fold {
 public:
  explicit Fold(int shift) {
    // Read as E4M3, a 6-bit code is smaller than its value by this power of two.
    if constexpr (E.bits == 6) shift += E.min_exponent + 6;
    second_ = two_to(kIsE5m2 ? shift >> 1 : 0);
    first_ = two_to(kIsE5m2 ? shift - (shift >> 1) : shift);
  }

  // Folds four codes, each of which is at the top of a byte.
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
  // E5M2's shifts span more powers of two than float16 has, so they take two multiplications.
  static constexpr bool kIsE5m2 = E.bits == 8 && E.mantissa_bits == 2;

  // Returns 2^exponent as two float16 values, saturating. Only a block of zeros has a shift above float16's range, and
  // any finite multiplier suits it.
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

// A `FoldRange` is the range of the row scales that some blocks of MXFP8 would each choose for themselves. Once it
// includes all of a row's blocks, its highest is that row's scale.
template <Encoding E>
struct FoldRange {
  // The high half is the highest scale as an E8M0 byte, or `kNan`. The low half is `kTop` less the lowest. So the
  // maximum of each half joins two ranges.
  u32 halves = 1 << 16;

  FoldRange() = default;

  // Makes the range of one block, from its largest code and its scale. A block of zeros suits any row scale.
  FoldRange(u32 largest, int byte) {
    const int own = byte + binade_of<E>(largest) - kTargetBinade;
    if (largest > 0) halves = max(own, 1) << 16 | (kTop - own);
    if (largest >= (E.mantissa_bits == 3 ? 0x7f : 0x7c) || byte == 0xff) halves = kNan << 16;
  }

  void include(FoldRange other) { halves = max_u16x2(halves, other.halves); }

  bool is_deep() const {
    return !is_nan() && kTop - int(halves & 0xffff) - highest() + kTargetBinade < kLeastFoldedBinade;
  }
  float row_scale() const { return from_bits(is_nan() ? kNanBits : highest() << 23 | is_deep() * kSignBit); }

  // Turns some of a block's codes into E4M3. In a deep row the block keeps a scale of its own, which this returns.
  template <int kWords>
  __forceinline__ int fold(Vector<u32, kWords>& codes, u32 largest, int byte) const {
    const OwnScale<E> own(largest, byte);
    const Fold<E> fold(is_deep() ? own.shift : byte - highest());
    static_for<kWords>([&](int i) { codes[i] = fold(codes[i]); });
    return own.byte;
  }

 private:
  static constexpr int kTargetBinade = kE4m3.max_exponent - (E.mantissa_bits == kE4m3.mantissa_bits);
  static constexpr int kTop = 512;
  static constexpr u32 kNan = 0xffff;

  bool is_nan() const { return halves >> 16 == kNan; }
  int highest() const { return min(int(halves >> 16), 254 + (E.max_exponent > kE4m3.max_exponent)); }
};

}  // namespace jbs
