// Joins softmaxes over parts of the keys, in a fixed order.
#pragma once

#include "common/attention/problem.cuh"

namespace jbs::attention {

// Four channels of one query's head. `sum` and `out` are relative to `top`.
struct Partial {
  float top = kLowest, sum = 0;
  Vector<float, 4> out{};

  void add(const Partial& other) {
    const float larger = fmaxf(top, other.top), kept = fast_exp2(top - larger), added = fast_exp2(other.top - larger);
    top = larger, sum = fmaf(sum, kept, other.sum * added);
    static_for<4>([&](int i) { out[i] = fmaf(out[i], kept, other.out[i] * added); });
  }
};

// One query's head, in memory.
template <int kHeadSize>
struct Part {
  Vector<float, 4> out[kHeadSize / 4];
  Pair<float> top_and_sum;

  Partial read(int quad) const {
    const auto both = load_vector<Pair<float>>(&top_and_sum);
    return {both[0], both[1], load_vector<Vector<float, 4>>(&out[quad])};
  }

  void write(int quad, const Partial& partial) {
    store_vector(&out[quad], partial.out);
    if (quad == 0) top_and_sum = {partial.top, partial.sum};
  }
};

template <Features F, class Bias, class Out>
inline void finish(const Problem<F, Bias>& problem, const Sequence& sequence, u32 row, int quad, Partial whole,
                   Out* out, float* log_sum_exp) {
  const auto normalise = problem.normaliser(sequence, row % F.heads, whole.top, whole.sum);
  static_for<4>([&](int i) { whole.out[i] = normalise(whole.out[i]); });
  store_vector(out + u64(row) * F.head_size + 4 * quad, narrow<Out>(whole.out));
  if (quad == 0) log_sum_exp[row] = normalise.log_sum_exp;
}

// A block takes one query's head. `parts` is [rows, splits].
template <int kThreads, Features F, class Bias, class Out>
__forceinline__ void merge(const void* parts, const Problem<F, Bias>& problem, int splits, Out* out,
                           float* log_sum_exp) {
  constexpr int kQuads = F.head_size / 4, kTeams = kThreads / kQuads;
  __shared__ Part<F.head_size> by_team[kTeams];
  const int quad = threadIdx.x % kQuads, team = threadIdx.x / kQuads;
  const Sequence sequence = problem.sequence(blockIdx.x / F.heads / problem.sizes.queries);
  const auto* own = static_cast<const Part<F.head_size>*>(parts) + u64(blockIdx.x) * splits;

  wait_for_previous_kernel();
  Partial whole;
#pragma unroll 4
  for (int split = team; split < splits; split += kTeams) whole.add(own[split].read(quad));
  by_team[team].write(quad, whole);
  __syncthreads();
  if (team > 0) return;
#pragma unroll 4
  for (int other = 1; other < min(kTeams, splits); ++other) whole.add(by_team[other].read(quad));
  finish(problem, sequence, blockIdx.x, quad, whole, out, log_sum_exp);
}

}  // namespace jbs::attention
