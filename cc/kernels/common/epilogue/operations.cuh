// This file holds the operations that generated functors call where C++'s own operator or function differs from JAX's.
// T is float or an integer type. jax_blockscale/fusion/operations.py lists every operation.
#pragma once

#include "common/util/vector.cuh"

namespace jbs::op {

template <class T>
constexpr bool kIsFloat = kSame<T, float>;
template <class T>
constexpr bool kIsSigned = T(-1) < T(0);
template <class T>
constexpr int kBits = 8 * sizeof(T);
template <class T>
constexpr T kHighest = T(~0ull >> (64 - kBits<T> + kIsSigned<T>));
template <class T>
constexpr T kLowest = T(~kHighest<T>);

// Returns `value` in a type whose arithmetic wraps. JAX's integers all wrap, but in C++ only unsigned ones do.
template <class T>
inline auto wrapping(T value) {
  if constexpr (kIsFloat<T>) {
    return value;
  } else if constexpr (sizeof(T) == 8) {
    return u64(value);
  } else {
    return u32(value);
  }
}

template <class T>
inline T add(T a, T b) {
  return wrapping(a) + wrapping(b);
}
template <class T>
inline T sub(T a, T b) {
  return wrapping(a) - wrapping(b);
}
template <class T>
inline T mul(T a, T b) {
  return wrapping(a) * wrapping(b);
}
template <class T>
inline T neg(T a) {
  return -wrapping(a);
}

inline float div(float a, float b) { return fast_divide(a, b); }
template <class T>
inline T div(T a, T b) {
  return b == 0 ? T(-1) : kIsSigned<T> && b == T(-1) ? neg(a) : T(a / b);
}

inline float rem(float a, float b) { return fmodf(a, b); }
template <class T>
inline T rem(T a, T b) {
  return b == 0 ? a : kIsSigned<T> && b == T(-1) ? T(0) : T(a % b);
}

inline float abs(float a) { return fabsf(a); }
template <class T>
inline T abs(T a) {
  return a > 0 ? a : kIsSigned<T> ? neg(a) : a;
}

// Returns 1 or -1, or `a` itself if it is a zero or NaN.
template <class T>
inline T sign(T a) {
  return a > 0 ? T(1) : a == 0 || a != a ? a : T(-1);
}

inline float max(float a, float b) { return max_or_nan(a, b); }
inline float min(float a, float b) { return min_or_nan(a, b); }
template <class T>
inline T max(T a, T b) {
  return a > b ? a : b;
}
template <class T>
inline T min(T a, T b) {
  return a < b ? a : b;
}

template <int kPower, class T>
inline T integer_pow(T a) {
  if constexpr (kPower < 0) {
    return div(T(1), integer_pow<-kPower>(a));
  } else if constexpr (kPower < 2) {
    return kPower == 0 ? T(1) : a;
  } else {
    const T even_part = integer_pow<kPower / 2>(mul(a, a));
    return kPower % 2 == 0 ? even_part : mul(even_part, a);
  }
}

constexpr float kLog2E = 1.44269504f;

inline float logistic(float a) { return fast_reciprocal(1.f + fast_exp2(-kLog2E * a)); }

// Returns `offset + tanh(a)`, the core of GELU, at a third of the cost of `tanhf`. Its absolute error is within 3e-7,
// which would be a poor relative error for a lone tanh near zero.
inline float plus_tanh(float offset, float a) {
  return fmaf(2.f, fast_reciprocal(1.f + fast_exp2(-2 * kLog2E * a)), offset - 1.f);
}

// Returns `offset + tanh(a)` within 1e-5, for results that are about to be rounded far more coarsely.
inline float plus_coarse_tanh(float offset, float a) {
#ifdef JBS_HAS_FAST_TANH
  return offset + fast_tanh(a);
#else
  return plus_tanh(offset, a);
#endif
}

inline bool is_finite(float a) { return fabsf(a) < from_bits(kInfinityBits); }

inline bool bitwise_not(bool a) { return !a; }
template <class T>
inline T bitwise_not(T a) {
  return ~a;
}

// In these three shifts, a count that is negative, or at least the type's width, shifts every bit out.
template <class T>
inline T shift_left(T a, T b) {
  return u64(b) < kBits<T> ? wrapping(a) << b : 0;
}
template <class T>
inline T shift_right_logical(T a, T b) {
  return u64(b) < kBits<T> ? (u64(a) << (64 - kBits<T>) >> (64 - kBits<T>)) >> b : 0;
}
template <class T>
inline T shift_right_arithmetic(T a, T b) {
  const int64 extended = int64(u64(a) << (64 - kBits<T>)) >> (64 - kBits<T>);
  return extended >> (u64(b) < kBits<T> ? int(b) : kBits<T> - 1);
}

template <class T>
inline T select_n(int which, T first, auto... others) {
  if constexpr (sizeof...(others) == 0) {
    return first;
  } else {
    return which <= 0 ? first : select_n(which - 1, others...);
  }
}

// Converts as JAX does: a float saturates on its way to an integer, and NaN gives zero.
template <class To, class From>
inline To convert(From a) {
  if constexpr (kIsFloat<From> && !kIsFloat<To> && !kSame<To, bool>) {
    return a != a ? 0 : a <= float(kLowest<To>) ? kLowest<To> : a >= float(kHighest<To>) ? kHighest<To> : To(a);
  } else {
    return To(a);
  }
}

}  // namespace jbs::op
