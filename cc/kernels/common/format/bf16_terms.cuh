// This file lets bfloat16 tensor cores multiply wider floats. A value is split into up to three bfloat16 *terms* that
// add up to it, each about 2^-8 of the one before.
#pragma once

#include "common/util/vector.cuh"

namespace jbs {

// `kExactTerms<T>` is the number of terms that hold any T exactly.
template <class T>
constexpr int kExactTerms = kSame<T, bfloat16>  ? 1
                            : kSame<T, float16> ? 2
                                                : 3;

// Returns the terms of two values, with `low` in the low half of each word. All terms but the last are truncated, so
// that they cannot overflow.
template <int kTerms>
inline Vector<u32, kTerms> split_into_terms(float low, float high) {
  Vector<u32, kTerms> terms;
  static_for<kTerms - 1>([&](int term) {
    terms[term] = to_bits(low) >> 16 | (to_bits(high) & 0xffff0000);
    low -= from_bits(to_bits(low) & 0xffff0000);
    high -= from_bits(to_bits(high) & 0xffff0000);
  });
  terms[kTerms - 1] = round_to_bf16x2(low, high);
  return terms;
}

// Calls `multiply(a, b)` for each pair of two operands' terms whose product is within `kTerms` of the leading one. The
// smallest products come first, so that tensor cores, which truncate as they accumulate, lose the least.
template <int kTerms, int kTermsOfA, int kTermsOfB>
__forceinline__ void for_each_term_pair(auto multiply) {
  static_for<kTerms * kTermsOfA>([&](auto i) {
    constexpr int kA = i.value % kTermsOfA, kB = kTerms - 1 - i.value / kTermsOfA - kA;
    if constexpr (kB >= 0 && kB < kTermsOfB) multiply(Index<kA>{}, Index<kB>{});
  });
}

}  // namespace jbs
