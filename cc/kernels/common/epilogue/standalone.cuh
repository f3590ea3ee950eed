// This file runs an epilogue as a kernel of its own. Each thread takes a *run*: eight adjacent columns of one row.
#pragma once

#include "common/epilogue/operands.cuh"

namespace jbs {

constexpr int kRunLength = 8;
constexpr int kApplyThreads = 256;

// `Rows` holds the result's sizes, and how the CTAs cover it.
struct Rows {
  int m, n;
  int row_threads;  // a CTA's threads along a row: a power of two that holds whole blocks of a quantized output
  int row_blocks;   // CTAs that cover a row
};

// Returns the elements of an operand's run that belong to one pair of its columns.
template <class T, int kCount>
inline auto of_pair(const Vector<T, kCount>& run, int pair) {
  if constexpr (kCount == kRunLength) {
    return Pair<T>{run[2 * pair], run[2 * pair + 1]};
  } else {
    return Vector<T, 1>{run[kCount == 1 ? 0 : pair]};
  }
}

template <class T, int kCount>
inline auto run_of(Vector<T, kCount>) -> Vector<T, kCount * kRunLength / 2>;

// Applies `Functor` to the run at `site`, a pair of columns at a time, and stores each of its results.
template <class Functor, class... Inputs, class... Outputs>
__forceinline__ void apply_to_run(Site site, const auto& y_input, const Tuple<Inputs...>& inputs,
                                  Tuple<Outputs...> outputs) {
  constexpr int kPairs = kRunLength / 2;
  const auto y = y_input.template load<kRunLength>(site);
  const auto runs = inputs.apply([&](const auto&... input) { return Tuple{input.template load<kRunLength>(site)...}; });
  const auto apply_to_pair = [&](int pair) {
    const Pair<float> wide{widen(y[2 * pair]), widen(y[2 * pair + 1])};
    return runs.apply([&](const auto&... run) { return Functor::apply(wide, of_pair(run, pair)...); });
  };

  decltype(apply_to_pair(0)) results[kPairs];
  static_for<kPairs>([&](auto pair) { results[pair] = apply_to_pair(pair); });
  static_for<sizeof...(Outputs)>([&](auto output) {
    decltype(run_of(results[0][output])) run;
    constexpr int kCount = sizeof(run) / sizeof(run[0]), kEach = kCount / kPairs;
    static_for<kCount>([&](int i) { run[i] = results[i / kEach][output][i % kEach]; });
    outputs[output].store(site, run);
  });
}

// Returns the start of a thread's run. A thread outside the result gets a site too and must not exit early, since a
// quantized output needs whole warps.
inline Site site_of(const Rows& rows, u32 block, u32 thread) {
  const u32 m = block / rows.row_blocks * (kApplyThreads / rows.row_threads) + thread / rows.row_threads;
  const int n = (block % rows.row_blocks * rows.row_threads + thread % rows.row_threads) * kRunLength;
  return {0, int(m), n, m < u32(rows.m) ? rows.n - n : Site::kOutside};
}

}  // namespace jbs
