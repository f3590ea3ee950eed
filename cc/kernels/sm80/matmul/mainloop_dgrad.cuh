// `DgradMainloop` multiplies a cotangent by the transpose of a prepared weight, in one of the loops that
// common/matmul/dgrad_loops.cuh chooses between. Each waits as mainloop.cuh does.
#pragma once

#include "common/format/bf16_terms.cuh"
#include "common/matmul/dgrad_loops.cuh"
#include "sm80/instructions.cuh"
#include "sm80/matmul/loader.cuh"

namespace jbs::sm80 {

template <Tiling C, class Loader>
class DgradMainloop {
  using Regular = typename Loader::Decoder;
  using Pipeline = typename Loader::Pipeline;
  using Stage = typename Loader::Stage;
  static_assert(C.wg_k_tiles == 1);

 public:
  // The epilogue multiplies the accumulators by the matrix's scale, times `kAccScale`.
  static constexpr float kAccScale = Regular::kAccScale;
  static constexpr bool kScalesRows = false;
  static constexpr bool kDispatchesTileM = true;

  __forceinline__ static void multiply(const Loader& loader, Pipeline& pipeline, const Subtile<C>& subtile,
                                       Accumulator<C.block_m> (&acc)[C.wg_n_tiles]) {
    dispatch_dgrad<C, Regular>(loader.scales, subtile.work, acc,
                               [&](const auto& decoder, auto& tile_acc) __attribute__((always_inline)) {
                                 sum_steps(decoder, pipeline, tile_acc, subtile.wg_n * C.wg_n_tiles);
                               });
  }

 private:
  // Sets `acc` to the sum of all steps.
  template <class Decoder, int kTileM>
  __forceinline__ static void sum_steps(const Decoder& decoder, Pipeline& pipeline,
                                        Accumulator<kTileM> (&acc)[C.wg_n_tiles], int first_tile) {
    static_for<C.wg_n_tiles>([&](int tile) { acc[tile] = {}; });
    MantissaScaling scalings[C.wg_n_tiles];
#pragma unroll 1
    for (int step = 0; step < pipeline.steps(); ++step) {
      // Wait for the stage, and read its packed weights into registers.
      Stage& stage = pipeline.acquire();
      typename Decoder::PackedFragment packed[C.wg_n_tiles];
      float mantissas[C.wg_n_tiles];
      static_for<C.wg_n_tiles>([&](int tile) {
        const auto& multipliers = *reinterpret_cast<const Multipliers*>(stage.scales[first_tile + tile][0]);
        packed[tile] = decoder.load_fragment(stage.weights[first_tile + tile][0], multipliers);
        mantissas[tile] = multipliers.mantissa();
      });

      // Start the loads into the stage that the previous step used.
      pipeline.refill();

      // Rescale.
      static_for<Decoder::kLeavesMantissa * C.wg_n_tiles>([&](int tile) {
        if (scalings[tile].changes_to(mantissas[tile])) scalings[tile].change_to(mantissas[tile], acc[tile]);
      });

      // Decode the weights and issue the MMAs.
      static_for<Decoder::kSlices / 2>([&](int i) { add_two_slices(acc, stage, decoder, packed, 2 * i); });
    }
    static_for<Decoder::kLeavesMantissa * C.wg_n_tiles>([&](int tile) { scalings[tile].change_to(1.f, acc[tile]); });
  }

  // Adds the two slices that one `ldmatrix` of activations serves.
  template <class Decoder, int kTileM>
  __forceinline__ static void add_two_slices(Accumulator<kTileM> (&acc)[C.wg_n_tiles], Stage& stage,
                                             const Decoder& decoder, const auto& packed, int first_slice) {
    constexpr int kXTerms = Loader::Activations::kTerms;
    Vector<Fragment, Decoder::kTerms> weights[C.wg_n_tiles][2];
    static_for<2 * C.wg_n_tiles>(
        [&](int i) { weights[i / 2][i % 2] = decoder.decode(packed[i / 2], first_slice + i % 2); });

    const SmemAddress first = stage.activations[0].vector_at(lane() % 8, 2 * first_slice + lane() / 8);
    static_for<kTileM / kFragmentM>([&](int n8) {
      Vector<u32, 4> x[kXTerms];
      static_for<kXTerms>(
          [&](int term) { x[term] = load_matrices(first + (term * C.block_m + n8 * kFragmentM) * kSwizzleBytes); });
      // The product of two second terms is too small to need an MMA.
      for_each_term_pair<2, Decoder::kTerms, kXTerms>([&](int w_term, int x_term) {
        static_for<2 * C.wg_n_tiles>([&](int j) {
          const int tile = j % C.wg_n_tiles, half = j / C.wg_n_tiles;
          add_mma<typename Decoder::Activation>(acc[tile], n8, weights[tile][half][w_term], x[x_term], half);
        });
      });
    });
  }
};

}  // namespace jbs::sm80
