// `DgradMainloop` multiplies a cotangent by the tiles that loader_dgrad.cuh brings, in one of the loops that
// common/matmul/dgrad_loops.cuh chooses between.
//
// Each waits as mainloop_bf16.cuh does. Where a mantissa changes along K, a consumer also waits for all its MMAs before
// it rescales the accumulators, and the other warpgroups keep the tensor cores busy.
#pragma once

#include "common/format/bf16_terms.cuh"
#include "common/matmul/dgrad_loops.cuh"
#include "sm90/matmul/loader_dgrad.cuh"

namespace jbs::sm90 {

template <Config C, class Loader>
class DgradMainloop {
  using Regular = typename Loader::Decoder;
  using Pipeline = typename Loader::Pipeline::Consumer;
  static_assert(C.wg_n_tiles == 1 && C.wg_k_tiles == 1);

 public:
  // The epilogue multiplies the accumulators by the matrix's scale, times `kAccScale`.
  static constexpr float kAccScale = Regular::kAccScale;
  static constexpr bool kScalesRows = false;

  __forceinline__ static void multiply(const Loader& loader, Pipeline& pipeline, Accumulator<C.block_m> (&acc)[1],
                                       const Problem& problem, const Work& work, int wg_n, int wg_k) {
    dispatch_dgrad<Tiling(C), Regular>(loader.rows, work, acc,
                                       [&](const auto& decoder, auto& tile_acc) __attribute__((always_inline)) {
                                         sum_steps(decoder, pipeline, tile_acc[0], problem, work, wg_n, wg_k);
                                       });
  }

 private:
  // Sets `acc` to the sum of all steps.
  template <class Decoder, int kColumns>
  __forceinline__ static void sum_steps(const Decoder& decoder, Pipeline& pipeline, Accumulator<kColumns>& acc,
                                        const Problem& problem, const Work& work, int wg_n, int wg_k) {
    // Groups of MMAs alternate between two sets of operand registers, each of which holds two fragments.
    constexpr int kGroupSlices = 2 / Decoder::kTerms, kGroups = Decoder::kSlices / kGroupSlices;
    using Fragments = Vector<Fragment, Decoder::kTerms>[kGroupSlices];

    // Prologue.
    acc = {};
    pin(acc);
    if (work.first_step >= work.end_step) return;
    // An irregular loop may multiply more rows than the stages hold. The writer drops their results.
    const int tile_m = Decoder::kIsRegular ? kColumns : tile_m_at<C>(tile_m_index_for<C>(work.end_m - work.first_m));
    MantissaScaling scaling;
    Fragments last = {};  // the operands of the MMAs that are in flight from one step to the next

#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step) {
      // Wait for the stage.
      const auto& stage = pipeline.acquire();
      const Descriptor activations(Loader::activations(stage, tile_m, wg_k));
      const Multipliers& multipliers = Loader::multipliers(stage, wg_n, wg_k);
      const auto packed = decoder.load_fragment(stage.weights[wg_k][wg_n], multipliers);

      static_for<kGroups>([&](auto group) {
        // Decode. The condition is always true, and saves registers as `decodes_in` explains. A dense kernel has enough
        // for its regular MX loop to do without.
        const bool is_last = group + 1 == kGroups;
        Fragments fresh, &weights = is_last ? last : fresh;
        if (!is_last ||
            (Decoder::kIsMx && Decoder::kIsRegular ? decodes_in<C>(step, problem) : step < problem.k_tiles)) {
          static_for<kGroupSlices>([&](int i) {
            weights[i] = decoder.decode(packed, group * kGroupSlices + i);
            static_for<Decoder::kTerms>([&](int term) { pin(weights[i][term]); });
          });
        }

        // Rescale.
        if (Decoder::kLeavesMantissa && group == 0 && scaling.changes_to(multipliers.mantissa())) {
          wait_for_mma_groups<0>();
          pin(acc);
          scaling.change_to(multipliers.mantissa(), acc);
          pin(acc);
        }

        // Issue the MMAs.
        start(acc, weights, activations, tile_m, group * kGroupSlices);

        // Release. One group stays in flight, so the first wait of a step retires the previous step.
        wait_for_mma_groups<1>();
        if (group == 0) pipeline.release_previous(/*exists=*/step != work.first_step);
      });
    }

    // Drain.
    wait_for_mma_groups<0>();
    pin(acc);
    pipeline.release_current();
    if constexpr (Decoder::kLeavesMantissa) scaling.change_to(1.f, acc);
  }

  // Issues one group of MMAs. The product of two second terms is too small to need one.
  template <int kTerms, int kSlices>
  __forceinline__ static void start(auto& acc, const Vector<Fragment, kTerms> (&weights)[kSlices],
                                    Descriptor activations, int tile_m, int first_slice) {
    begin_mma_group();
    static_for<kSlices>([&](auto i) {
      for_each_term_pair<2, kTerms, Loader::kTerms>([&](auto w_term, auto x_term) {
        mma<true>(acc, weights[i][w_term],
                  activations.swizzled(Loader::activation_offset(tile_m, first_slice + i, x_term)));
      });
    });
    commit_mma_group();
  }
};

}  // namespace jbs::sm90
