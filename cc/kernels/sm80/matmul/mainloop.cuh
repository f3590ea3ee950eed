// bfloat16 activations by weights that each warp decodes in its registers. Weights are the MMA's 16 rows, and tokens
// its 8 columns.
#pragma once

#include "common/format/decode_bf16.cuh"
#include "sm80/instructions.cuh"
#include "sm80/matmul/loader.cuh"

namespace jbs::sm80 {

template <Tiling C, class Loader>
class Mainloop {
  using Decoder = typename Loader::Decoder;
  using Stage = typename Loader::Stage;
  static constexpr int kTerms = Loader::Activations::kTerms;

 public:
  // The epilogue multiplies by the weight's row scales, times this.
  static constexpr float kSumScale = Loader::kHasScales ? 1.f : Decoder::kSumScale;
  static constexpr bool kScalesRows = false;

  template <int kWidth>
  __forceinline__ static void multiply(const Loader&, typename Loader::Ring& ring, const Patch<C>& patch,
                                       Accumulator<kWidth> (&sums)[C.group_tiles]) {
    const int first_tile = patch.channel_group * C.group_tiles;
    static_for<C.group_tiles>([&](int tile) { sums[tile] = {}; });
#pragma unroll 1
    for (int step = 0; step < ring.steps(); ++step) {
      Stage& stage = ring.acquire();
      typename Decoder::Tile::Share shares[C.depth][C.group_tiles];
      static_for<C.depth * C.group_tiles>([&](int i) {
        const int k_tile = i / C.group_tiles, tile = i % C.group_tiles;
        shares[k_tile][tile] = stage.weights[first_tile + tile][k_tile].share(warpgroup_thread());
      });
      ring.refill();
      static_for<C.depth * Decoder::kSlices / kSlices>([&](int i) {
        const int k_tile = i * kSlices / Decoder::kSlices;
        add_slices(sums, stage, shares[k_tile], first_tile, k_tile, i * kSlices % Decoder::kSlices);
      });
    }
  }

 private:
  // Decoded together. One load of activations serves two. Under float32 scales, a whole tile is summed from zero.
  static constexpr int kSlices = Loader::kHasScales ? Decoder::kSlices : 2;

  template <int kWidth>
  __forceinline__ static void add_slices(Accumulator<kWidth> (&sums)[C.group_tiles], Stage& stage, const auto& shares,
                                         int first_tile, int k_tile, int first_slice) {
    Fragment weights[C.group_tiles][kSlices];
    Pair<float> scales[C.group_tiles];
    static_for<C.group_tiles>([&](int tile) {
      static_for<kSlices>([&](int i) { weights[tile][i] = Decoder::decode(shares[tile], first_slice + i); });
      if constexpr (Loader::kHasScales) {
        const auto own = load_vector<Pair<float>>(&stage.scales[first_tile + tile][k_tile][even_channel()]);
        scales[tile] = {own[0] * Decoder::kSumScale, own[1] * Decoder::kSumScale};
      }
    });
    static_for<kWidth / kQuadTokens>([&](int quad) {
      Accumulator<kQuadTokens> unscaled[C.group_tiles] = {};
      static_for<kSlices / 2 * kTerms>([&](int i) {
        const int slice = i / kTerms * 2;
        const Anchor first = stage.activations[0].piece(lane() % 8, 2 * (first_slice + slice) + lane() / 8);
        const int row = (k_tile * kTerms + i % kTerms) * C.tokens + quad * kQuadTokens;
        const auto tokens = load_matrices(first + row * kPanelBytes);
        static_for<2 * C.group_tiles>([&](int n) {
          const int tile = n % C.group_tiles, half = n / C.group_tiles;
          if constexpr (Loader::kHasScales) {
            add_product<bfloat16>(unscaled[tile], 0, weights[tile][slice + half], tokens, half);
          } else {
            add_product<bfloat16>(sums[tile], quad, weights[tile][slice + half], tokens, half);
          }
        });
      });
      static_for<Loader::kHasScales * 4 * C.group_tiles>([&](int n) {
        float& sum = sums[n / 4].values[4 * quad + n % 4];
        sum = fmaf(unscaled[n / 4].values[n % 4], scales[n / 4][n % 4 / 2], sum);
      });
    });
  }
};

}  // namespace jbs::sm80
