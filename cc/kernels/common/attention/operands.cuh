// These helpers turn queries, keys, values and probabilities into MMA operands. An element becomes one 16-bit value, or
// where that would lose bits, several bfloat16 terms that add up to it (common/format/bf16_terms.cuh).
#pragma once

#include "common/attention/qkv_reader.cuh"
#include "common/format/bf16_terms.cuh"
#include "common/ptx/mma.cuh"

namespace jbs::attention {

// An `Operand` turns what a `Reader` loads into up to `kMostTerms` terms of type T. Unless `kTakesRowScale`, it leaves
// out the row's scale, as `Reader::pair` does.
template <class Reader_, class T, int kMostTerms, bool kTakesRowScale>
struct Operand {
  using Reader = Reader_;
  static constexpr int kTerms = smaller(kMostTerms, Reader::exact_terms(kTakesRowScale));
  static constexpr bool kIsDirect = kTerms == 1 && kSame<typename Reader::Decoded, T>;

  // Returns a word for each term, which holds channel `i` of the run `first` and channel `j` of the run `second`.
  __forceinline__ static Vector<u32, kTerms> pair(const auto& first, int i, const auto& second, int j,
                                                  auto... row_scale) {
    if constexpr (kIsDirect) {
      return {Reader::pair(first, i, second, j, row_scale...)};
    } else {
      return split_into_terms<kTerms>((Reader::value(first, i) * ... * row_scale),
                                      (Reader::value(second, j) * ... * row_scale));
    }
  }
};

// Returns two probabilities as the terms of an operand.
template <class T, int kTerms>
inline Vector<u32, kTerms> probability_terms(Pair<float> pair) {
  if constexpr (kTerms == 1) return {__builtin_bit_cast(u32, narrow<T>(pair))};
  return split_into_terms<kTerms>(pair[0], pair[1]);
}

// Adds the matmul of two operands in terms to `accumulator`. Tensor cores truncate when they accumulate, and over many
// keys that would undo what the terms gain. So several terms are accumulated from zero, and then added with rounding.
template <class T, int kTerms, int kRowTerms, int kColumnTerms>
inline void add_terms(Vector<float, 4>& accumulator, const Vector<u32, 4> (&rows)[kRowTerms],
                      const Pair<u32> (&columns)[kColumnTerms]) {
  if constexpr (kTerms == 1) {
    mma<T>(accumulator, rows[0], columns[0]);
  } else {
    Vector<float, 4> own{};
    for_each_term_pair<kTerms, kRowTerms, kColumnTerms>([&](int a, int b) { mma<T>(own, rows[a], columns[b]); });
    static_for<4>([&](int i) { accumulator[i] += own[i]; });
  }
}

}  // namespace jbs::attention
