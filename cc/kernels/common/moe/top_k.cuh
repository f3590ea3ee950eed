// This file chooses a few tokens' experts from a router's logits, in the dispatch kernel. `TopK` in
// jax_blockscale/reference/routing.py defines the results.
#pragma once

#include "common/ptx/warp.cuh"

namespace jbs {

// Returns an integer that orders floats as `lax.top_k` does, from negative NaN to positive NaN. It is its own inverse.
inline int32 in_total_order(int32 bits) { return bits ^ (bits >> 31 & 0x7fffffff); }

// Returns every token's ids, in shared memory. A warp takes a token at a time, and each CTA works out all of them. The
// first CTA also writes them to `ids`, and their weights to `weights`.
template <int kExperts, int kTopK, bool kNormalizes, int kMaxChoices, int kThreads>
__forceinline__ const int32* choose_experts(const float* logits, int32* ids, float* weights, int tokens) {
  __shared__ int32 chosen[kMaxChoices];
  constexpr int kOwn = ceil_div(kExperts, 32);
  constexpr int32 kLeast = -0x7fffffff - 1;
  const int lane = threadIdx.x % 32;
  for (int token = threadIdx.x / 32; token < tokens; token += kThreads / 32) {
    float own[kOwn];
    u32 open = 0;  // a bit for each of this lane's experts that may yet be chosen
    static_for<kOwn>([&](int i) {
      own[i] = logits[token * kExperts + min(32 * i + lane, kExperts - 1)];
      open |= u32(32 * i + lane < kExperts) << i;
    });

    // Lane r keeps the choice of round r. Among equal logits, the first expert wins.
    int id = 0;
    float logit = 0;
#pragma unroll 1
    for (int round = 0; round < kTopK; ++round) {
      int32 best = kLeast, first = kExperts;
      static_for<kOwn>([&](int i) {
        const int32 key = in_total_order(to_bits(own[i]));
        if (open >> i & 1 && (key > best || first == kExperts)) best = key, first = 32 * i + lane;
      });
      const int32 highest = __reduce_max_sync(~0u, best);
      const int32 winner = __reduce_min_sync(~0u, best == highest ? first : kExperts);
      if (winner % 32 == lane) open &= ~(1u << winner / 32);
      if (lane == round) id = winner, logit = from_bits(in_total_order(highest));
    }
    if (lane < kTopK) chosen[token * kTopK + lane] = id;
    if (blockIdx.x > 0) continue;

    const float largest = __shfl_sync(~0u, logit, 0), term = lane < kTopK ? expf(logit - largest) : 0;
    float sum = term;
    if constexpr (!kNormalizes) static_for<kOwn>([&](int i) { sum += open >> i & 1 ? expf(own[i] - largest) : 0; });
    sum = sum_of_lanes<32>(sum);
    if (lane < kTopK) ids[token * kTopK + lane] = id, weights[token * kTopK + lane] = term / sum;
  }
  __syncthreads();
  return chosen;
}

}  // namespace jbs
