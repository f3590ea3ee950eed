// `Fp8GroupwiseMainloop` multiplies FP8 operands that both have 1 by 128 scales, in the largest tile: the wgrad of the
// "fp8" recipe. It gives the bits of mainloop_promote.cuh, which defines the terms.
//
// Each promotion needs 32 scales of x in every thread. Loading those after the MMAs would stall it several times, since
// the other consumer's MMAs keep shared memory busy. So a thread loads them while its first weight tile's MMAs run, and
// holds them for the second. That takes nearly all of its 240 registers.
#pragma once

#include "sm90/matmul/warpgroup_operands.cuh"

namespace jbs::sm90 {

template <Config C, class Loader>
class Fp8GroupwiseMainloop {
  using Operands = WarpgroupOperands<C, Loader>;
  using Stage = typename Loader::Stage;
  using Acc = Accumulator<C.block_m>;
  static_assert(Operands::kIsInPlace && Loader::kX == Scaling::kGroup && Loader::kW == Scaling::kGroup);
  static_assert(C.block_k_tiles() == kGroupTiles && !C.is_ragged());

 public:
  static constexpr float kAccScale = 1.f;
  static constexpr bool kScalesRows = true;

  __forceinline__ static void multiply(const Loader& loader, typename Loader::Pipeline::Consumer& pipeline,
                                       Acc (&acc)[C.wg_n_tiles], const Problem& problem, const Work& work, int wg_n,
                                       int) {
    static_for<C.wg_n_tiles>([&](int tile) { acc[tile] = {}; });
    if (work.first_step >= work.end_step) return;
    const Operands operands{loader, problem, work, wg_n * C.wg_n_tiles, 0};
    prefetch_to_l1(loader.row_scale(problem, work, operands.first_tile, even_n()));

    Acc partial;
#pragma unroll 1
    for (int steps = work.end_step - work.first_step; steps > 0; --steps) {
      const Stage& stage = pipeline.acquire();
      Pair<float> w_scales[C.wg_n_tiles], x_scales[C.fragments()];
      static_for<C.wg_n_tiles>([&](auto tile) {
        start(partial, stage, operands, tile);

        // Load all the scales now. The first promotion waits for x's, so no load is in flight at the release.
        if constexpr (tile.value == 0) {
          const float* of_weight = &stage.scales[Loader::kXScales + operands.first_tile * kTileN + even_n()];
          const float* of_x = &stage.scales[fragment_column()];
          static_for<C.wg_n_tiles>([&](int i) { w_scales[i] = load_vector<Pair<float>>(of_weight + i * kTileN); });
          static_for<C.fragments()>([&](int n8) { x_scales[n8] = load_vector<Pair<float>>(of_x + n8 * kFragmentM); });
        }

        // Wait for the MMAs, and release the stage if they were its last.
        wait_for_mma_groups<0>();
        pin(partial);
        if (tile + 1 == C.wg_n_tiles) pipeline.release_current();

        // Promote.
        float* sums = acc[tile].values;
        static_for<C.block_m / 2>([&](int i) {
          sums[i] = fmaf(partial.values[i], x_scales[i / 4][i % 2] * w_scales[tile][i / 2 % 2], sums[i]);
        });
        pin(acc[tile]);
      });
    }

    // Apply the weight's row scales. The epilogue would load them before the loop, which has no registers for them.
    static_for<C.wg_n_tiles>([&](int tile) {
      const Pair<float> scales = operands.row_scales(tile, Operands::thread_anew() / 4 * 2);
      static_for<C.block_m / 2>([&](int i) { acc[tile].values[i] *= scales[i / 2 % 2]; });
    });
  }

 private:
  // Issues the MMAs that set `partial` to one weight tile's sum over the stage's scale group.
  __forceinline__ static void start(Acc& partial, const Stage& stage, const Operands& operands, int tile) {
    const Descriptor activations(stage.activations), weights(&operands.weights(stage, tile, 0));
    begin_mma_group();
    static_for<kGroupTiles * Loader::Decoder::kSlices>([&](auto slice) {
      mma<(slice.value > 0)>(partial, weights.unswizzled(slice % 2, slice / 2 * sizeof(typename Loader::Tile)),
                             activations.swizzled(slice * kSliceBytes));
    });
    commit_mma_group();
  }
};

}  // namespace jbs::sm90
