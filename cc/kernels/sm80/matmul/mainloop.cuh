// This mainloop multiplies 16-bit activations by weights that each warp decodes to that type in its registers. The
// MMA's 16 rows are along N (the weight), and its 8 columns are along M. A *slice* is the 16 of K that one MMA takes.
//
// The MMAs are synchronous, so the only waits are the pipeline's (loader.cuh).
#pragma once

#include "common/format/decode_bf16.cuh"
#include "sm80/instructions.cuh"
#include "sm80/matmul/loader.cuh"

namespace jbs::sm80 {

template <Tiling C, class Loader>
class Mainloop {
  using Decoder = typename Loader::Decoder;
  using Stage = typename Loader::Stage;
  using T = typename Decoder::Activation;
  static constexpr int kTerms = Loader::Activations::kTerms;

 public:
  // The epilogue multiplies the accumulators by the weight's row scales, times `kAccScale`.
  static constexpr float kAccScale = Loader::kHasScales ? 1.f : Decoder::kAccScale;
  static constexpr bool kScalesRows = false;

  template <int kTileM>
  __forceinline__ static void multiply(const Loader&, typename Loader::Pipeline& pipeline, const Subtile<C>& subtile,
                                       Accumulator<kTileM> (&acc)[C.wg_n_tiles]) {
    const int first_tile = subtile.wg_n * C.wg_n_tiles;
    static_for<C.wg_n_tiles>([&](int tile) { acc[tile] = {}; });
#pragma unroll 1
    for (int step = 0; step < pipeline.steps(); ++step) {
      // Wait for the stage, and read its packed weights into registers.
      Stage& stage = pipeline.acquire();
      typename Decoder::Tile::PackedFragment packed[C.wg_k_tiles][C.wg_n_tiles];
      static_for<C.wg_k_tiles * C.wg_n_tiles>([&](int i) {
        const int k_tile = i / C.wg_n_tiles, tile = i % C.wg_n_tiles;
        packed[k_tile][tile] = stage.weights[first_tile + tile][k_tile].load_fragment(warpgroup_thread());
      });

      // Start the loads into the stage that the previous step used.
      pipeline.refill();

      // Decode the weights and issue the MMAs.
      static_for<C.wg_k_tiles * Decoder::kSlices / kSlices>([&](int i) {
        const int k_tile = i * kSlices / Decoder::kSlices;
        add_slices(acc, stage, packed[k_tile], first_tile, k_tile, i * kSlices % Decoder::kSlices);
      });
    }
  }

 private:
  // `kSlices` slices are decoded together. That is two, which one `ldmatrix` of activations serves. Under float32
  // scales it is a whole weight tile, which is accumulated from zero and then promoted.
  static constexpr int kSlices = Loader::kHasScales ? Decoder::kSlices : 2;

  template <int kTileM>
  __forceinline__ static void add_slices(Accumulator<kTileM> (&acc)[C.wg_n_tiles], Stage& stage, const auto& packed,
                                         int first_tile, int k_tile, int first_slice) {
    // Decode the weights, and read any float32 scales.
    Vector<Fragment, Decoder::kTerms> weights[C.wg_n_tiles][kSlices];
    Pair<float> scales[C.wg_n_tiles];
    static_for<C.wg_n_tiles>([&](int tile) {
      static_for<kSlices>([&](int i) { weights[tile][i] = as_terms(Decoder::decode(packed[tile], first_slice + i)); });
      if constexpr (Loader::kHasScales) {
        const auto own = load_vector<Pair<float>>(&stage.scales[first_tile + tile][k_tile][even_n()]);
        scales[tile] = {own[0] * Decoder::kAccScale, own[1] * Decoder::kAccScale};
      }
    });

    static_for<kTileM / kFragmentM>([&](int n8) {
      // Load this n8 fragment's activations, and issue the MMAs.
      Accumulator<kFragmentM> unscaled[C.wg_n_tiles] = {};
      static_for<kSlices / 2 * kTerms>([&](int i) {
        const int slice = i / kTerms * 2;
        const SmemAddress first = stage.activations[0].vector_at(lane() % 8, 2 * (first_slice + slice) + lane() / 8);
        const int row = (k_tile * kTerms + i % kTerms) * C.block_m + n8 * kFragmentM;
        const auto x = load_matrices(first + row * kSwizzleBytes);
        static_for<2 * C.wg_n_tiles * Decoder::kTerms>([&](int j) {
          const int tile = j % C.wg_n_tiles, half = j / C.wg_n_tiles % 2, term = j / C.wg_n_tiles / 2;
          if (term == 1 && i % kTerms == 1) return;  // the product of two second terms is too small to need an MMA
          if constexpr (Loader::kHasScales) {
            add_mma<T>(unscaled[tile], 0, weights[tile][slice + half][term], x, half);
          } else {
            add_mma<T>(acc[tile], n8, weights[tile][slice + half][term], x, half);
          }
        });
      });

      // Promote: under float32 scales, scale the tile's sums and add them to the accumulators.
      static_for<Loader::kHasScales * 4 * C.wg_n_tiles>([&](int j) {
        float& sum = acc[j / 4].values[4 * n8 + j % 4];
        sum = fmaf(unscaled[j / 4].values[j % 4], scales[j / 4][j % 4 / 2], sum);
      });
    });
  }
};

}  // namespace jbs::sm80
