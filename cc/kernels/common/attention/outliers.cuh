// This kernel flags the tiles of queries for which FP8 attention is too coarse, because keys or values that they do not
// see have enlarged the scales. A 16-bit flash kernel then recomputes those tiles.
//
// jax_blockscale/reference/attention/outliers.py defines the test and explains its constants.
#pragma once

#include "common/attention/quantize_qkv.cuh"

namespace jbs::attention {

constexpr int kSampledKeys = 32;
constexpr float kHarmlessNoise = 0.025f, kKeyRatio = 2, kValueRatio = 512, kMaskingBias = -16;
constexpr float kRoundingNoise = 0.288675f;  // the standard deviation of an error of up to half a step

// Returns the first visible key of a query's segment, provided that the segment is one range of keys that includes
// `own`.
inline int start_of_segment(const auto& row, int own) {
  int start = row.span.start;
  while (start < own) {
    const int middle = start + (own - start) / 2;
    if (row.segment_of(middle) == row.segment) {
      own = middle;
    } else {
      start = middle + 1;
    }
  }
  return start;
}

// Returns the largest difference in any channel between a key of a tile and the next key.
template <int kHeadSize>
inline float gap_to_next(const QuantizedKeys<kHeadSize>& tile, int key) {
  u32 gaps = 0;
#pragma unroll 2
  for (int vector = 0; vector < kHeadSize / 16; ++vector) {
    const auto codes = [&](int row) {
      return load_vector<Vector<u32, 4>>(&tile.codes.vectors[row / 8][vector][row % 8]);
    };
    const auto own = codes(key), next = codes(key + 1);
    static_for<4>([&](int i) { gaps = __vmaxu4(gaps, __vabsdiffs4(own[i], next[i])); });
  }
  return max(max(gaps >> 24, gaps >> 16 & 0xff), max(gaps >> 8 & 0xff, gaps & 0xff)) * tile.scale;
}

// Writes whether any of a CTA's queries fails the test. A CTA takes `kRecomputeQueries` queries of one head, a thread
// each.
template <Features F, class Bias>
__forceinline__ void flag_outlier_tiles(const Problem<F, Bias>& problem, const Magnitudes& magnitudes,
                                        const QuantizedKeys<F.head_size>* keys, int key_tiles, bool* needs_recompute) {
  pdl_launch_dependents();
  const u32 tiles = ceil_div(problem.sizes.queries, kRecomputeQueries), all_heads = blockIdx.x / tiles;
  const Sequence sequence = problem.sequence(all_heads / F.heads);
  const int first_query = blockIdx.x % tiles * kRecomputeQueries, query = first_query + threadIdx.x;
  const auto row = problem.query_row(sequence, query, all_heads % F.heads);
  const Span span = row.span, of_block = problem.span(sequence, first_query, kRecomputeQueries);
  const u64 first_tile = u64(all_heads / F.gqa_group()) * key_tiles;
  pdl_wait();

  // Find the largest key and value in the tiles that this CTA's queries read.
  Pair<float> amax{};
  for (int tile = of_block.start / kTileKeys + threadIdx.x % 32; tile * kTileKeys < of_block.end; tile += 32) {
    static_for<2>([&](int i) { amax[i] = max_or_nan(amax[i], magnitudes.tile_amax[first_tile + tile][i]); });
  }
  const float key_amax = max_of_lanes<32>(amax[0]), value_amax = max_of_lanes<32>(amax[1]);

  // The keys pass outright if their rounding noise is harmless. Every comparison from here on is written so that an
  // amax that is not finite fails it.
  bool keys_pass = true, values_pass = true;
  if (span.start < span.end) {
    const float norm = magnitudes.query_norms[u64(all_heads) * problem.sizes.queries + query];
    keys_pass = norm * fabsf(problem.sizes.scale) * key_amax * (kRoundingNoise / 127 / kLog2E) <= kHarmlessNoise;
    values_pass = false;
  }

  // Sample the keys that this query sees, until both the keys and the values have passed.
  const auto sees = [&](int key) {
    if (F.has_bias && !(widen(row.bias[problem.sizes.bias.column(key)]) > kMaskingBias)) return false;
    return row.sees(key, row.segment_of(key));
  };
  const auto sample = [&](int key) {
    if (!sees(key)) return;
    const u64 index = first_tile * kTileKeys + key;
    values_pass |= value_amax / kValueRatio - magnitudes.value_amax[index] <= 0;
    if (keys_pass || key % kTileKeys == kTileKeys - 1 || !sees(key + 1)) return;
    keys_pass = key_amax / kKeyRatio - gap_to_next(keys[index / kTileKeys], key % kTileKeys) <= 0;
  };
  const int own = span.nearest(query), first = min(own + kSampledKeys / 2, span.end) - kSampledKeys;
#pragma unroll 1
  for (int i = kSampledKeys; i >= 0 && !(keys_pass && values_pass); --i) {
    sample(i == kSampledKeys ? start_of_segment(row, own) : first + i);
  }

  const bool any_needs_recompute = __syncthreads_or(!(keys_pass && values_pass));
  if (threadIdx.x == 0) needs_recompute[blockIdx.x] = any_needs_recompute;
}

}  // namespace jbs::attention
