// `WarpgroupOperands` is what one consumer warpgroup multiplies for one output tile: its weight tiles, their row
// scales, and the rows of x. The promoting mainloop and its exact loop both find their operands through it.
#pragma once

#include "common/format/decode_fp8.cuh"
#include "sm90/matmul/loader.cuh"

namespace jbs::sm90 {

template <Config C, class Loader>
struct WarpgroupOperands {
  using Decoder = typename Loader::Decoder;

  // A weight is *in place* if it is E4M3 already, so that the MMA reads it from shared memory. Any other is decoded in
  // registers: folded to E4M3 for FP8 activations, or else decoded to bfloat16.
  static constexpr bool kIsDequantized = kSame<Decoder, DequantizedDecoder<kE4m3>>;
  static constexpr bool kIsInPlace = kIsDequantized || kSame<Decoder, InPlaceDecoder<kE4m3>>;
  static constexpr bool kFolds = Decoder::kSlices == 2 && !kIsInPlace;
  static constexpr bool kMayBeDeep = kFolds || kIsDequantized;  // MX activations only ever meet MX weights

  const Loader& loader;
  const Problem& problem;
  const Work& work;
  int first_tile;  // the warpgroup's first weight tile along N, within the output tile
  int wg_k;

  // Returns the number of the output tile's rows that exist.
  int valid_m() const { return min(work.end_m - work.first_m, C.block_m); }

  // Returns one of the warpgroup's weight tiles in a stage. A scale group is two tiles along K, its `half` 0 and 1.
  __forceinline__ const auto& weights(const typename Loader::Stage& stage, int tile, int half) const {
    return stage.weights[Loader::weight_index(first_tile + tile, wg_k * C.wg_k_tiles + half)];
  }

  // Returns the weight's row scales at `n` and `n + 1` of one of those tiles.
  Pair<float> row_scales(int tile, int n = even_n()) const {
    return load_vector<Pair<float>>(loader.row_scale(problem, work, first_tile + tile, n));
  }

  // Returns the thread's index opaquely, so that what depends on it is computed here, and not held in registers from
  // before a loop.
  static u32 thread_anew() {
    u32 thread = warpgroup_thread();
    hold(thread);
    return thread;
  }
};

}  // namespace jbs::sm90
