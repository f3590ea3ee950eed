// `PlainMainloop` multiplies the two bfloat16 operands that loader_plain.cuh brings. As in mainloop.cuh, the MMA's 16
// rows are along N, and its 8 columns along M.
#pragma once

#include "sm80/matmul/loader_plain.cuh"

namespace jbs::sm80 {

template <Tiling C, class Loader>
class PlainMainloop {
  using Decoder = typename Loader::Decoder;

 public:
  // The epilogue has no row scales to apply.
  static constexpr float kAccScale = 1.f;
  static constexpr bool kScalesRows = true;

  template <int kTileM>
  __forceinline__ static void multiply(const Loader&, typename Loader::Pipeline& pipeline, const Subtile<C>& subtile,
                                       Accumulator<kTileM> (&acc)[C.wg_n_tiles]) {
    static_for<C.wg_n_tiles>([&](int tile) { acc[tile] = {}; });
#pragma unroll 1
    for (int step = subtile.work.first_step; step < subtile.work.end_step; ++step) {
      // Wait for the stage, and read its weights into registers.
      auto& stage = pipeline.advance();
      Fragment weights[C.wg_n_tiles][Decoder::kSlices];
      static_for<C.wg_n_tiles>([&](int tile) {
        const auto words = Decoder::load_fragment(stage.weight_tile(subtile.wg_n * C.wg_n_tiles + tile));
        static_for<Decoder::kSlices>([&](int slice) { weights[tile][slice] = Decoder::decode(words, slice); });
      });

      // Issue the MMAs, two slices of one n8 fragment at a time.
      static_for<Decoder::kSlices / 2 * kTileM / kFragmentM>([&](int i) {
        const int slice = i / (kTileM / kFragmentM) * 2, n8 = i % (kTileM / kFragmentM);
        const auto x = load_activations(stage.activations, n8, slice);
        static_for<2 * C.wg_n_tiles>([&](int j) {
          const int tile = j % C.wg_n_tiles, half = j / C.wg_n_tiles;
          add_mma<bfloat16>(acc[tile], n8, weights[tile][slice + half], x, half);
        });
      });
    }
  }

 private:
  // Returns an n8 fragment's B operands for `slice` and the next. A segmented matmul's are transposed as they load.
  __forceinline__ static Vector<u32, 4> load_activations(ActivationTile<C.block_m>& tile, int n8, int slice) {
    if constexpr (C.is_ragged()) {
      const SmemAddress first = tile.vector_at(lane() % 8, 2 * slice + lane() / 8);
      return load_matrices(first + n8 * kFragmentM * kSwizzleBytes);
    } else {
      const SmemAddress first = tile.vector_at(lane(), n8 % 8);
      return load_matrices<true>(first + (n8 / 8 * kTileK + 16 * slice) * kSwizzleBytes);
    }
  }
};

}  // namespace jbs::sm80
