// Finds the queries for which keys or values that they do not see make 8 bits too coarse, as
// jax_blockscale/reference/attention/outliers.py defines. A 16-bit kernel then does their tiles again.
#pragma once

#include "common/attention/quantize_qkv.cuh"

namespace jbs::attention {

constexpr int kSampledKeys = 32;
constexpr float kHarmlessNoise = 0.025f, kKeyRatio = 2, kValueRatio = 512, kHidingBias = -16;
constexpr float kRoundingNoise = 0.288675f;  // the standard deviation of an error of up to half a step

// Returns the first visible key of a query's segment, if that is one run of keys that includes `own`.
inline int start_of_segment(const auto& line, int own) {
  int start = line.span.start;
  while (start < own) {
    const int middle = start + (own - start) / 2;
    line.segment_of(middle) == line.segment ? own = middle : start = middle + 1;
  }
  return start;
}

// Returns the largest difference in any channel between a key of a tile and the next.
template <int kHeadSize>
inline float gap_to_next(const RoundedKeys<kHeadSize>& tile, int key) {
  u32 gaps = 0;
#pragma unroll 2
  for (int piece = 0; piece < kHeadSize / 16; ++piece) {
    const auto codes = [&](int row) {
      return load_vector<Vector<u32, 4>>(&tile.codes.pieces[row / 8][piece][row % 8]);
    };
    const auto own = codes(key), next = codes(key + 1);
    static_for<4>([&](int i) { gaps = __vmaxu4(gaps, __vabsdiffs4(own[i], next[i])); });
  }
  return max(max(gaps >> 24, gaps >> 16 & 0xff), max(gaps >> 8 & 0xff, gaps & 0xff)) * tile.scale;
}

// A block takes `kRedoneQueries` of one head, a thread each, and writes whether any of them is spoiled.
template <Features F, class Bias>
__forceinline__ void find_spoiled(const Problem<F, Bias>& problem, const Magnitudes& magnitudes,
                                  const RoundedKeys<F.head_size>* keys, int key_tiles, bool* is_spoiled) {
  allow_next_kernel();
  const u32 tiles = ceil_div(problem.sizes.queries, kRedoneQueries), all_heads = blockIdx.x / tiles;
  const Sequence sequence = problem.sequence(all_heads / F.heads);
  const int first_query = blockIdx.x % tiles * kRedoneQueries, query = first_query + threadIdx.x;
  const auto line = problem.line(sequence, query, all_heads % F.heads);
  const Span span = line.span, of_block = problem.span(sequence, first_query, kRedoneQueries);
  const u64 first_tile = u64(all_heads / F.group()) * key_tiles;
  wait_for_previous_kernel();

  Pair<float> tops{};
  for (int tile = of_block.start / kTileKeys + threadIdx.x % 32; tile * kTileKeys < of_block.end; tile += 32) {
    static_for<2>([&](int i) { tops[i] = max_or_nan(tops[i], magnitudes.tile_tops[first_tile + tile][i]); });
  }
  const float key_top = max_of_lanes<32>(tops[0]), value_top = max_of_lanes<32>(tops[1]);

  // The comparisons are written so that a top that is not finite fails them.
  bool keys_suit = true, values_suit = true;
  if (span.start < span.end) {
    const float norm = magnitudes.query_norms[u64(all_heads) * problem.sizes.queries + query];
    keys_suit = norm * fabsf(problem.sizes.scale) * key_top * (kRoundingNoise / 127 / kLog2E) <= kHarmlessNoise;
    values_suit = false;
  }
  const auto sees = [&](int key) {
    if (F.has_bias && !(widen(line.bias[problem.sizes.bias.column(key)]) > kHidingBias)) return false;
    return line.sees(key, line.segment_of(key));
  };
  const auto sample = [&](int key) {
    if (!sees(key)) return;
    const u64 index = first_tile * kTileKeys + key;
    values_suit |= value_top / kValueRatio - magnitudes.value_tops[index] <= 0;
    if (keys_suit || key % kTileKeys == kTileKeys - 1 || !sees(key + 1)) return;
    keys_suit = key_top / kKeyRatio - gap_to_next(keys[index / kTileKeys], key % kTileKeys) <= 0;
  };
  const int own = span.nearest(query), first = min(own + kSampledKeys / 2, span.end) - kSampledKeys;
#pragma unroll 1
  for (int i = kSampledKeys; i >= 0 && !(keys_suit && values_suit); --i) {
    sample(i == kSampledKeys ? start_of_segment(line, own) : first + i);
  }

  const bool is_any_spoiled = __syncthreads_or(!(keys_suit && values_suit));
  if (threadIdx.x == 0) is_spoiled[blockIdx.x] = is_any_spoiled;
}

}  // namespace jbs::attention
