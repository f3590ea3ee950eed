// This file defines the element types of arrays, under NumPy's names so that generated source can spell a dtype as it
// is. Kernels compute on floats as float32, and `widen` and `narrow` convert as JAX's casts do.
#pragma once

#include "common/ptx/intrinsics.cuh"
#include "common/util/meta.cuh"

namespace jbs {

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = u8;
using uint16 = u16;
using uint32 = u32;
using uint64 = u64;
using float32 = float;

struct bfloat16 {
  u16 bits;
};
struct float16 {
  u16 bits;
};
struct float8_e4m3fn {
  u8 bits;
};
struct float8_e8m0fnu {
  u8 bits;
};
struct float8_e5m2 {
  u8 bits;
};

constexpr u32 kSignBit = 0x80000000, kInfinityBits = 0x7f800000, kNanBits = 0x7fc00000;

inline u32 to_bits(float value) { return __builtin_bit_cast(u32, value); }
inline float from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }

template <class T>
inline T widen(T value) {
  return value;
}
inline float widen(bfloat16 value) { return from_bits(u32(value.bits) << 16); }
inline float widen(float16 value) { return widen_f16(value.bits); }
inline float widen(float8_e8m0fnu value) {
  return from_bits(value.bits == 0 || value.bits == 0xff ? value.bits << 23 | 0x400000 : value.bits << 23);
}
inline float widen(float8_e5m2 value) { return widen_f16(value.bits << 8); }
inline float widen(float8_e4m3fn value) {
  const int magnitude = value.bits & 0x7f;
  return magnitude == 0x7f ? from_bits(kNanBits) : 256.f * widen_f16((value.bits & 0x80) << 8 | magnitude << 7);
}

// `Wide<T>` is the type in which a T is computed on: float for a float type, and T itself otherwise.
template <class T>
using Wide = decltype(widen(T{}));

template <class T>
inline T narrow(Wide<T> value) {
  if constexpr (kSame<T, bfloat16>) {
    return {u16(round_to_bf16x2(value, 0))};
  } else if constexpr (kSame<T, float16>) {
    return {u16(round_to_f16x2(value, 0))};
  } else if constexpr (kSame<T, float8_e4m3fn>) {  // overflows to NaN
    return {u8(saturate_to_e4m3x2(value, 0) + (fabsf(value) > 464.f))};
  } else if constexpr (kSame<T, float8_e5m2>) {  // overflows to infinity
    return {u8(saturate_to_e5m2x2(value, 0) + (fabsf(value) >= 61440.f))};
  } else {
    return value;
  }
}

// Returns the value of type T that is nearest to `value`, widened again.
template <class T>
inline Wide<T> round_to(Wide<T> value) {
  if constexpr (kSame<T, bfloat16>) {
    return from_bits(round_to_bf16x2(0, value));
  } else {
    return widen(narrow<T>(value));
  }
}

}  // namespace jbs
