// Finds the queries for which keys or values that they do not see make 8 bits too coarse, as
// jax_blockscale/reference/attention/outliers.py defines. A 16-bit kernel then does their tiles again.
#pragma once

#include "common/attention/eight_bit.cuh"

namespace jbs::attention {

constexpr int kSampledKeys = 32;
constexpr float kHarmlessNoise = 0.025f, kKeyRatio = 2.5f, kValueRatio = 512, kHidingBias = -16;

// A block takes `kRedoneQueries` of one head, a thread each, and writes whether any of them is spoiled.
template <Features F, class Bias>
__forceinline__ void find_spoiled(const Problem<F, Bias>& problem, const Magnitudes& magnitudes, int key_tiles,
                                  bool* is_spoiled) {
  allow_next_kernel();
  const u32 tiles = ceil_div(problem.sizes.queries, kRedoneQueries), all_heads = blockIdx.x / tiles;
  const Sequence sequence = problem.sequence(all_heads / F.heads);
  const int query = blockIdx.x % tiles * kRedoneQueries + threadIdx.x;
  const auto line = problem.line(sequence, query, all_heads % F.heads);
  const u64 first_tile = u64(all_heads / F.group()) * key_tiles;
  wait_for_previous_kernel();

  Pair<float> tops{};
  for (int tile = threadIdx.x % 32; tile * kTileKeys < sequence.keys; tile += 32) {
    static_for<2>([&](int i) { tops[i] = max_or_nan(tops[i], magnitudes.tile_tops[first_tile + tile][i]); });
  }
  const float key_top = max_of_lanes<32>(tops[0]), value_top = max_of_lanes<32>(tops[1]);

  // The comparisons are written so that a top that is not finite fails them.
  bool keys_suit = true, values_suit = true;
  if (line.span.start < line.span.end) {
    const float norm = magnitudes.query_norms[u64(all_heads) * problem.sizes.queries + query];
    keys_suit = norm * fabsf(problem.sizes.scale) * key_top * (0.288675f / 127 / kLog2E) <= kHarmlessNoise;
    values_suit = false;
  }
  const auto sees = [&](int key) {
    if (F.has_bias && !(widen(line.bias[problem.sizes.bias.column(key)]) > kHidingBias)) return false;
    return line.sees(key, line.segment_of(key));
  };
  const int first = min(line.span.nearest(query) + kSampledKeys / 2, line.span.end) + 1 - kSampledKeys & ~1;
  for (int key = first; key < first + kSampledKeys && !(keys_suit && values_suit); key += 2) {
    const bool is_seen[] = {sees(key), sees(key + 1)};
    const u64 index = first_tile * kTileKeys + key;
    if (is_seen[0] && is_seen[1]) keys_suit |= key_top / kKeyRatio - magnitudes.key_gaps[index / 2] <= 0;
    static_for<2>([&](int i) {
      if (is_seen[i]) values_suit |= value_top / kValueRatio - magnitudes.value_tops[index + i] <= 0;
    });
  }
  const bool is_any_spoiled = __syncthreads_or(!(keys_suit && values_suit));
  if (threadIdx.x == 0) is_spoiled[blockIdx.x] = is_any_spoiled;
}

}  // namespace jbs::attention
