// The mainloop for bfloat16 activations by weights whose block scales fit in bfloat16. Each consumer warpgroup
// decodes its weights in registers while its previous MMAs run, and one set of sums runs through all of K.
#pragma once

#include "common/format/decode_bf16.cuh"
#include "sm90/matmul/loader.cuh"

namespace jbs::sm90 {

template <Config C, class Loader>
struct Mainloop {
  using Decoder = typename Loader::Decoder;
  using Share = typename Decoder::Tile::Share;
  // The epilogue multiplies by the weight's row scales, times this.
  static constexpr float kSumScale = Decoder::kSumScale;
  static constexpr bool kScalesRows = false;

  __forceinline__ static void multiply(const Loader&, typename Loader::Ring::Consumer& ring,
                                       Accumulator<C.tokens> (&sums)[C.group_tiles], const Problem& problem,
                                       const Work& work, int channel_group, int k_group) {
    static_for<C.group_tiles>([&](int tile) { sums[tile] = {}, pin(sums[tile]); });
    if (work.first_step >= work.end_step) return;

    Fragments last = {};
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step) {
      const auto& stage = ring.acquire();
      const Descriptor activations(Loader::activations(stage, C.tokens, k_group));
      const auto load_share = [&](int i) {
        const int tile = channel_group * C.group_tiles + i % C.group_tiles;
        return stage.weights[Loader::weight_index(tile, k_group * C.depth + i / C.group_tiles)].share(
            warpgroup_thread());
      };
      Share next = load_share(0);
      static_for<kShares>([&](auto i) {
        const Share share = next;
        if constexpr (i + 1 < kShares) next = load_share(i + 1);
        static_for<kGroups>([&](auto group) {
          const bool is_last = i + 1 == kShares && group + 1 == kGroups;
          Fragments fresh, &weights = is_last ? last : fresh;
          if (!is_last || decodes_in<C>(step, problem)) decode(weights, share, group * kGroupSlices);
          start(sums[i % C.group_tiles], weights, activations, i / C.group_tiles, group * kGroupSlices);
          // One group stays in flight, so the first wait of a step retires the previous step.
          wait_for_mma_groups<1>();
          if (i == 0 && group == 0) ring.release_previous(/*exists=*/step != work.first_step);
        });
      });
    }

    wait_for_mma_groups<0>();
    static_for<C.group_tiles>([&](int tile) { pin(sums[tile]); });
    ring.release_current();
  }

 private:
  static constexpr int kShares = C.group_tiles * C.depth;  // weight tiles that a warpgroup takes from a stage
  // Groups of MMAs alternate between two sets of operand registers, so a step needs an even number.
  static constexpr int kGroups = kShares % 2 == 0 ? 1 : 2, kGroupSlices = Decoder::kSlices / kGroups;
  using Fragments = Fragment[kGroupSlices];

  __forceinline__ static void decode(Fragments& weights, const Share& share, int first_slice) {
#pragma unroll
    for (int i = 0; i < kGroupSlices; ++i) weights[i] = Decoder::decode(share, first_slice + i), pin(weights[i]);
  }

  __forceinline__ static void start(Accumulator<C.tokens>& sums, const Fragments& weights, Descriptor activations,
                                    int k_tile, int first_slice) {
    begin_mma_group();
    static_for<kGroupSlices * Loader::kTerms>([&](int i) {
      const int slice = i / Loader::kTerms, term = i % Loader::kTerms;
      mma<true>(sums, weights[slice],
                activations.swizzled(Loader::activation_offset(C.tokens, k_tile, first_slice + slice, term)));
    });
    commit_mma_group();
  }
};

}  // namespace jbs::sm90
