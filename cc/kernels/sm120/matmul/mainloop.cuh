// This mainloop multiplies quantized activations by quantized weights, on tensor cores that apply the block scales of
// both. It runs in sm80/matmul/kernel.cuh, on the pipeline of sm80/matmul/loader.cuh. The MMA's 16 rows are along N
// (the weight), and its 8 columns are along M.
#pragma once

#include "sm120/instructions.cuh"
#include "sm120/matmul/loader_x.cuh"
#include "sm80/instructions.cuh"

namespace jbs::sm120 {

// An `Unpacker` turns a thread's `PackedFragment` of a weight tile, in a `scaled` layout, into the registers of an MMA.
// It takes the place of sm80's decoder.
template <Kind kKind_, Element kElement_>
struct Unpacker {
  static constexpr Kind kKind = kKind_;
  static constexpr Element kElement = kElement_;
  static constexpr int kBits = bits_of(kElement);
  using Tile = jbs::Tile<kBits, blocks_of(kKind) / 2>;

  // Returns the A operand of one slice, with each code in the bits where the MMA takes it.
  static Fragment codes(const typename Tile::PackedFragment& packed, int slice) {
    if constexpr (kKind != Kind::kBytes) {
      return packed.codes;
    } else {
      Fragment fragment;
      static_for<4>([&](int i) {
        const int half = i / 2, quartet = 4 * (i % 2) + 2 * slice + half;
        if constexpr (kBits == 4) {
          fragment[i] = (half ? packed.codes[quartet / 2] >> 2 : packed.codes[quartet / 2] << 2) & 0x3c3c3c3c;
        } else {
          fragment[i] = kBits == 6 ? packed.quartet(quartet) >> 2 & 0x3f3f3f3f : packed.quartet(quartet);
        }
      });
      return fragment;
    }
  }

  // Returns the scales of one slice. Even lanes give those of the even n, and odd lanes those of the odd n. NVFP4's
  // signs are dropped, because a prepared weight's codes already have them.
  static u32 scales(const typename Tile::PackedFragment& packed, int slice) {
    const u32 bytes =
        permute_bytes(packed.scales[0], packed.scales[blocks_of(kKind) / 4], lane() % 2 ? 0x7632 : 0x5410);
    return kKind == Kind::kNvfp4 ? bytes & 0x7f7f7f7f : bytes >> 8 * slice;
  }
};

template <Tiling C, class Loader>
class Mainloop {
  using Weights = typename Loader::Decoder;
  using Activations = typename Loader::Activations;
  static constexpr Kind kKind = Weights::kKind;
  static constexpr int kTileSlices = slices_of(kKind), kSliceBlocks = blocks_of(kKind) / kTileSlices;

 public:
  // The epilogue multiplies the accumulators by the weight's row scales, times `kAccScale`.
  static constexpr float kAccScale = 1.f;
  static constexpr bool kScalesRows = false;

  template <int kTileM>
  __forceinline__ static void multiply(const Loader& loader, typename Loader::Pipeline& pipeline,
                                       const Subtile<C>& subtile, Accumulator<kTileM> (&acc)[C.wg_n_tiles]) {
    const int first_tile = subtile.wg_n * C.wg_n_tiles;
    static_for<C.wg_n_tiles>([&](int tile) { acc[tile] = {}; });
#pragma unroll 1
    for (int step = 0; step < pipeline.steps(); ++step) {
      // Wait for the stage, and read its packed weights into registers.
      typename Loader::Stage& stage = pipeline.acquire();
      typename Weights::Tile::PackedFragment packed[C.wg_n_tiles][C.wg_k_tiles];
      static_for<C.wg_k_tiles * C.wg_n_tiles>([&](int i) {
        const int k_tile = i / C.wg_n_tiles, tile = i % C.wg_n_tiles;
        packed[tile][k_tile] = stage.weights[first_tile + tile][k_tile].load_fragment(warpgroup_thread());
      });

      // Start the loads into the stage that the previous step used.
      pipeline.refill();

      // Unpack the weights and issue the MMAs.
      static_for<C.wg_k_tiles * kTileSlices / 2>([&](int i) { add_two_slices(acc, stage.activations, packed, 2 * i); });
    }
    if constexpr (kKind == Kind::kNvfp4) scale_x_rows(acc, loader.x.tensor_scales, subtile);
  }

 private:
  // Accumulates two slices of K, which one `ldmatrix` of activations serves.
  template <int kTileM>
  __forceinline__ static void add_two_slices(Accumulator<kTileM> (&acc)[C.wg_n_tiles], typename Activations::Stage& x,
                                             const auto& packed, int first_slice) {
    // Unpack the weights of both slices.
    Fragment weights[2][C.wg_n_tiles];
    u32 weight_scales[2][C.wg_n_tiles];
    static_for<2 * C.wg_n_tiles>([&](int j) {
      const int tile = j / 2, slice = first_slice + j % 2;
      weights[j % 2][tile] = Weights::codes(packed[tile][slice / kTileSlices], slice % kTileSlices);
      weight_scales[j % 2][tile] = Weights::scales(packed[tile][slice / kTileSlices], slice % kTileSlices);
    });

    // For each n8 fragment, load the codes and scales of x, and issue the MMAs.
    const SmemAddress first = x.vector_at(lane() % 8, 2 * first_slice + lane() / 8);
    static_for<kTileM / kFragmentM>([&](int n8) {
      const auto codes = load_matrices(first + n8 * kFragmentM * Activations::kRowBytes);
      const auto scales = x.scales[n8 * kFragmentM + lane() / 4];
      static_for<2>([&](int i) {
        const int block = (first_slice + i) * kSliceBlocks;
        Pair<u32> x_codes{codes[2 * i], codes[2 * i + 1]};
        u32 x_scales = scales[block / 4] >> block % 4 * 8;
        if constexpr (kKind == Kind::kNvfp4) move_signs(x_scales, x_codes);
        static_for<C.wg_n_tiles>([&](int tile) {
          scaled_mma<kKind, Weights::kElement, Activations::kElement>(acc[tile].values + 4 * n8, weights[i][tile],
                                                                      x_codes, weight_scales[i][tile], x_scales);
        });
      });
    });
  }

  // Moves the signs of x's E4M3 scales into the codes of their blocks. A block is one word in each of two lanes.
  static void move_signs(u32& scales, Pair<u32>& codes) {
    static_for<2>([&](int half) {
      const u32 block = 2 * half + lane() % 4 / 2;
      codes[half] ^= permute_bytes(scales, 0, (8 + block) * 0x1111) & 0x88888888;
    });
    scales &= 0x7f7f7f7f;
  }

  // Multiplies each row of the results by x's tensor scale. Past the last row any scale will do, since the writer drops
  // those results.
  template <int kTileM>
  __forceinline__ static void scale_x_rows(Accumulator<kTileM> (&acc)[C.wg_n_tiles], const float* x_scales,
                                           const Subtile<C>& subtile) {
    const float* scales = x_scales + first_row_of(subtile.problem, subtile.work);
    const int last = subtile.work.end_m - subtile.work.first_m - 1;
    static_for<kTileM / 4>([&](int i) {
      const int n8 = i / 2, column = i % 2;
      const float scale = __ldg(scales + min(n8 * kFragmentM + fragment_column() + column, last));
      static_for<2 * C.wg_n_tiles>([&](int j) { acc[j / 2].values[4 * n8 + 2 * (j % 2) + column] *= scale; });
    });
  }
};

}  // namespace jbs::sm120
