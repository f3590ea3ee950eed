// `Bf16Mainloop` multiplies 16-bit activations by weights whose decoder applies their block scales, so one set of
// accumulators runs through all of K. The tensor cores take bfloat16, or float16 for a plain or an integer weight.
//
// A consumer waits for the producer to fill each stage, and decodes its next weights in registers while its previous
// group of MMAs runs. It releases a stage once the MMAs that read it have retired, which is early in the next step.
#pragma once

#include "common/format/bf16_terms.cuh"
#include "common/format/decode_bf16.cuh"
#include "sm90/matmul/loader.cuh"

namespace jbs::sm90 {

template <Config C, class Loader>
struct Bf16Mainloop {
  using Decoder = typename Loader::Decoder;
  // The epilogue multiplies the accumulators by the weight's row scales, times `kAccScale`.
  static constexpr float kAccScale = Decoder::kAccScale;
  static constexpr bool kScalesRows = false;

  __forceinline__ static void multiply(const Loader&, typename Loader::Pipeline::Consumer& pipeline,
                                       Accumulator<C.block_m> (&acc)[C.wg_n_tiles], const Problem& problem,
                                       const Work& work, int wg_n, int wg_k) {
    // Prologue.
    static_for<C.wg_n_tiles>([&](int tile) {
      acc[tile] = {};
      pin(acc[tile]);
    });
    if (work.first_step >= work.end_step) return;

    const auto read_tile = Loader::tile_reader();
    Fragments last = {};  // the operands of the MMAs that are in flight from one step to the next
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step) {
      // Wait for the stage.
      const auto& stage = pipeline.acquire();
      const u64 activations = Descriptor(Loader::activations(stage, C.block_m, wg_k)).swizzled(0);
      const auto load_packed = [&](int i) {
        return read_tile(stage, wg_n * C.wg_n_tiles + i % C.wg_n_tiles, wg_k * C.wg_k_tiles + i / C.wg_n_tiles);
      };
      auto next = load_packed(0);
      static_for<kWeightTiles>([&](auto i) {
        // Load the next weight tile's fragment, to hide its latency.
        const auto packed = next;
        if constexpr (i + 1 < kWeightTiles) next = load_packed(i + 1);
        static_for<kGroups>([&](auto group) {
          // Decode.
          const bool is_last = i + 1 == kWeightTiles && group + 1 == kGroups;
          Fragments fresh, &weights = is_last ? last : fresh;
          if (!is_last || decodes_in<C>(step, problem)) decode(weights, packed, group * kGroupSlices);

          // Issue the MMAs.
          start(acc[i % C.wg_n_tiles], weights, activations, i / C.wg_n_tiles, group * kGroupSlices);

          // Release. One group stays in flight, so the first wait of a step retires the previous step.
          wait_for_mma_groups<1>();
          if (i == 0 && group == 0) pipeline.release_previous(/*exists=*/step != work.first_step);
        });
      });
    }

    // Drain.
    wait_for_mma_groups<0>();
    static_for<C.wg_n_tiles>([&](int tile) { pin(acc[tile]); });
    pipeline.release_current();
  }

 private:
  static constexpr int kWeightTiles = C.wg_n_tiles * C.wg_k_tiles;  // weight tiles that a warpgroup takes from a stage
  // Groups of MMAs alternate between two sets of operand registers, so a step needs an even number of groups.
  static constexpr int kGroups = (kWeightTiles % 2 == 0 ? 1 : 2) * Decoder::kTerms;
  static constexpr int kGroupSlices = Decoder::kSlices / kGroups;
  using Fragments = Vector<Fragment, Decoder::kTerms>[kGroupSlices];

  __forceinline__ static void decode(Fragments& weights, const auto& packed, int first_slice) {
#pragma unroll
    for (int i = 0; i < kGroupSlices; ++i) {
      weights[i] = as_terms(Decoder::decode(packed, first_slice + i));
      static_for<Decoder::kTerms>([&](int term) { pin(weights[i][term]); });
    }
  }

  // Issues one group of MMAs: `kGroupSlices` slices, for each pair of terms that matters.
  __forceinline__ static void start(Accumulator<C.block_m>& acc, const Fragments& weights, u64 activations, int k_tile,
                                    int first_slice) {
    begin_mma_group();
    static_for<kGroupSlices>([&](int i) {
      for_each_term_pair<2, Decoder::kTerms, Loader::kTerms>([&](int w_term, int x_term) {
        mma<true>(acc, weights[i][w_term],
                  advanced(activations, Loader::activation_offset(C.block_m, k_tile, first_slice + i, x_term)));
      });
    });
    commit_mma_group();
  }
};

}  // namespace jbs::sm90
