// Joins softmaxes over parts of the keys, in a fixed order.
#pragma once

#include "common/attention/split_kv.cuh"

namespace jbs::attention {

// Four channels of one query's head. `sum` and `out` are relative to `top`.
struct Partial {
  float top = kLowest, sum = 0;
  Vector<float, 4> out{};

  template <int kCount>
  __forceinline__ void add(const Partial (&others)[kCount]) {
    float largest = top;
    static_for<kCount>([&](int n) { largest = fmaxf(largest, others[n].top); });
    const float kept = fast_exp2(top - largest);
    top = largest, sum *= kept;
    static_for<4>([&](int i) { out[i] *= kept; });
    static_for<kCount>([&](int n) {
      const float weight = fast_exp2(others[n].top - largest);
      sum = fmaf(others[n].sum, weight, sum);
      static_for<4>([&](int i) { out[i] = fmaf(others[n].out[i], weight, out[i]); });
    });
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

// `line` counts the heads of the sequence's queries.
template <Features F, class Bias, class Out>
inline void finish(const Problem<F, Bias>& problem, const Sequence& sequence, u32 line, int quad, Partial whole,
                   Out* out, float* log_sum_exp) {
  const u32 row = problem.query_row(sequence, 0, 0) + line;
  const auto normalise = problem.normaliser(sequence, line % F.heads, whole.top, whole.sum);
  static_for<4>([&](int i) { whole.out[i] = normalise(whole.out[i]); });
  store_vector(out + u64(row) * F.head_size + 4 * quad, narrow<Out>(whole.out));
  if (quad == 0) log_sum_exp[row] = normalise.log_sum_exp;
}

// A block takes one line of one cut.
template <int kThreads, int kStep, int kWarps, Features F, class Bias>
__forceinline__ void merge(const Problem<F, Bias>& problem, int splits, auto* out, float* log_sum_exp,
                           const Part<F.head_size>* parts) {
  constexpr int kQuads = F.head_size / 4, kTeams = kThreads / kQuads, kInFlight = 5;
  __shared__ Part<F.head_size> by_team[kTeams];
  const int quad = threadIdx.x % kQuads, team = threadIdx.x / kQuads;
  const u32 lines = problem.sizes.queries * F.heads, line = blockIdx.x % lines;

  const Cut cut = Splits<kStep, kWarps, F, Bias>(problem, splits).cut(blockIdx.x / lines);
  const Sequence sequence = problem.sequence(cut.sequence);
  // Some block must wait in any case, since what follows the call waits only for this kernel.
  if (cut.splits > 1 || blockIdx.x == 0) wait_for_previous_kernel();
  if (cut.splits <= 1) return;
  Partial whole;
  for (int first = team; first < cut.splits; first += kInFlight * kTeams) {
    Partial loaded[kInFlight];
    static_for<kInFlight>([&](int n) {
      const int i = first + n * kTeams;
      if (i < cut.splits) loaded[n] = parts[part_index(cut.first_split + i, i == 0) * lines + line].read(quad);
    });
    whole.add(loaded);
  }
  by_team[team].write(quad, whole);
  __syncthreads();
  if (team > 0) return;
  Partial others[kTeams - 1];
  static_for<kTeams - 1>([&](int i) { others[i] = by_team[i + 1].read(quad); });
  whole.add(others);
  finish(problem, sequence, line, quad, whole, out, log_sum_exp);
}

}  // namespace jbs::attention
