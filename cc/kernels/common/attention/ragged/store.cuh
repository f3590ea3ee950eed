// The store kernel does what a ragged step's plan (plan.cuh) leaves to be done before attention: it stores the new
// tokens, writes the results of those that no attention kernel takes, and sorts the long entries.
#pragma once

#include "common/attention/ragged/plan.cuh"
#include "common/attention/row_writers.cuh"

namespace jbs::attention {

// Returns a key by which the costliest entries come first. It keeps only the two leading bits of an entry's keys, so
// that a sequence's neighbouring entries stay together, and share their keys in L2.
inline int cost_class(const Sequence& entry) { return to_bits(float(max(entry.keys - 1, 0))) >> 22; }

// Sorts the long entries, stably. A warp places an entry by counting those that come before it.
template <int kThreads>
__forceinline__ void sort_long_entries(Entries& sorted, const Sequence* unsorted) {
  const int count = sorted.count, lane = threadIdx.x % 32;
  for (int index = (blockIdx.x * kThreads + threadIdx.x) / 32; index < count; index += gridDim.x * kThreads / 32) {
    const Sequence own = unsorted[index];
    int before = 0;
    for (int other = lane; other < count; other += 32)
      before += cost_class(unsorted[other]) + (other < index) > cost_class(own);
    before = __reduce_add_sync(~0u, before);
    if (lane == 0) (&sorted.list[0])[before] = own;
  }
}

// Writes zeros or NaN as the results of one GQA group of a token. `kLanes` lanes share them.
template <int kLanes, Features F, class Out>
__forceinline__ void fill_results(u64 group, bool is_nan, Out* out, float* log_sum_exp) {
  Vector<float, 8> run;
  static_for<8>([&](int i) { run[i] = is_nan ? from_bits(kNanBits) : 0; });
  for (int i = threadIdx.x % kLanes; i < F.gqa_group() * F.value_size / 8; i += kLanes) {
    store_vector(out + group * F.gqa_group() * F.value_size + 8 * i, narrow<Out>(run));
    if (i < F.gqa_group()) log_sum_exp[group * F.gqa_group() + i] = is_nan ? run[0] : kMasked;
  }
}

// Runs the store kernel, in which `kLanes` lanes take one KV head of one token. `new_rows` has the keys' and the
// values' `NewRows`, or nothing if the tokens are already in the pool.
template <int kLanes, int kThreads, Features F>
__forceinline__ void store_step(int tokens, StepPlan plan, auto* out, float* log_sum_exp, const auto&... new_rows) {
  pdl_wait();
  pdl_launch_dependents();

  store_tokens<kLanes, kThreads>(plan.targets, tokens, F.kv_heads, F.page_size, new_rows...);
  const u32 row = row_of_thread<kLanes, kThreads>(), token = row / F.kv_heads;
  if (token < tokens && plan.targets[token] < 0)
    fill_results<kLanes, F>(row, plan.targets[token] == kNanTarget, out, log_sum_exp);
  sort_long_entries<kThreads>(*plan.long_entries, plan.unsorted);
}

}  // namespace jbs::attention
