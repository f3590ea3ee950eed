// The combine kernel of an MoE layer gives each token the weighted sum of its experts' results, added in the order of
// its choices. A thread takes a run of `kRun` adjacent features of one token.
#pragma once

#include "common/util/vector.cuh"

namespace jbs {

struct Combining {
  int tokens;                // tokens in each of the batch
  int row_runs, row_blocks;  // runs, and CTAs, that cover a row
};

// `places` has the row of each choice, as dispatch.cuh writes it. A choice whose place is negative adds nothing.
template <int kTopK, int kRun, int kThreads, class T, class Weight, class Out>
__forceinline__ void combine(const T* rows, const int32* places, const Weight* weights, Out* out, const Combining& c) {
  const u64 token = blockIdx.x / c.row_blocks, first_row = token / u32(c.tokens) * c.tokens * kTopK;
  const int run = blockIdx.x % c.row_blocks * kThreads + threadIdx.x;
  if (run >= c.row_runs) return;

  Vector<float, kRun> sums{};
#pragma unroll 8
  for (int choice = 0; choice < kTopK; ++choice) {
    // A choice that adds nothing loads a row too. A branch around the load would serialize the loads.
    const int place = places[token * kTopK + choice];
    const float weight = widen(weights[token * kTopK + choice]);
    const auto row =
        widen(load_vector<Vector<T, kRun>>(rows + ((first_row + larger(place, 0)) * c.row_runs + run) * kRun));
    static_for<kRun>([&](int i) { sums[i] = fmaf(place < 0 ? 0 : weight, place < 0 ? 0 : row[i], sums[i]); });
  }
  store_vector(out + (token * c.row_runs + run) * kRun, narrow<Out>(sums));
}

}  // namespace jbs
