// Scalar types and conversions. NVRTC is given no toolkit headers, so they are spelled out here.
#pragma once

namespace jbs {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

struct bfloat16 {
  u16 bits;
};
struct float16 {
  u16 bits;
};
using float32 = float;

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

// Two neighbouring values, loaded and stored as one access.
template <class T>
struct alignas(2 * sizeof(T)) Pair {
  T even, odd;
};

inline float widen(float32 value) { return value; }
inline float widen(bfloat16 value) { return __uint_as_float(u32(value.bits) << 16); }
inline float widen(float16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

template <class T>
inline Pair<T> narrow(Pair<float> pair) {
  if constexpr (kSame<T, float32>) {
    return pair;
  } else {
    u32 bits;
    if constexpr (kSame<T, bfloat16>) {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(pair.odd), "f"(pair.even));
    } else {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(pair.odd), "f"(pair.even));
    }
    return __builtin_bit_cast(Pair<T>, bits);
  }
}

// One access: the compiler may split a plain copy of the struct.
template <class T>
inline void store(Pair<T>* to, Pair<T> pair) {
  if constexpr (sizeof(pair) == sizeof(u32)) {
    *reinterpret_cast<u32*>(to) = __builtin_bit_cast(u32, pair);
  } else {
    *reinterpret_cast<float2*>(to) = __builtin_bit_cast(float2, pair);
  }
}

// Two bfloat16 products. Subnormal inputs are honoured.
inline u32 multiply_bf16x2(u32 a, u32 b) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// One half of a word in both halves. Written like this, ptxas folds it into the product's operand.
inline u32 both_low(u32 word) {
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low};}" : "+r"(word));
  return word;
}
inline u32 both_high(u32 word) {
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high};}" : "+r"(word));
  return word;
}

template <int kValue>
struct Index {
  constexpr operator int() const { return kValue; }
};

// A loop whose index is a constant from the start. `#pragma unroll` can come too late to keep an array
// that it indexes in registers.
template <int kCount>
__forceinline__ void static_for(auto body) {
  if constexpr (kCount > 0) static_for<kCount - 1>(body), body(Index<kCount - 1>{});
}

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

}  // namespace jbs
