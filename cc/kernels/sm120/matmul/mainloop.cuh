// Quantized activations by quantized weights, on tensor cores that apply both's block scales. As in sm80, weights are
// the MMA's 16 rows, and tokens its 8 columns.
#pragma once

#include "sm120/instructions.cuh"
#include "sm120/matmul/loader_x.cuh"
#include "sm80/instructions.cuh"

namespace jbs::sm120 {

// From a thread's share of a tile, in a `scaled` layout, to the registers of an MMA.
template <Kind kKind_, Element kElement_>
struct Unpacker {
  static constexpr Kind kKind = kKind_;
  static constexpr Element kElement = kElement_;
  static constexpr int kBits = bits_of(kElement);
  using Tile = jbs::Tile<kBits, blocks_of(kKind) / 2>;

  static Fragment codes(const typename Tile::Share& share, int slice) {
    if constexpr (kKind != Kind::kBytes) {
      return share.codes;
    } else {
      Fragment fragment;
      static_for<4>([&](int i) {
        const int half = i / 2, quartet = 4 * (i % 2) + 2 * slice + half;
        if constexpr (kBits == 4) {
          fragment[i] = (half ? share.codes[quartet / 2] >> 2 : share.codes[quartet / 2] << 2) & 0x3c3c3c3c;
        } else {
          fragment[i] = kBits == 6 ? share.quartet(quartet) >> 2 & 0x3f3f3f3f : share.quartet(quartet);
        }
      });
      return fragment;
    }
  }

  // Even lanes give the even channel's. A weight's codes already have the signs of its scales.
  static u32 scales(const typename Tile::Share& share, int slice) {
    const u32 bytes = permute_bytes(share.scales[0], share.scales[blocks_of(kKind) / 4], lane() % 2 ? 0x7632 : 0x5410);
    return kKind == Kind::kNvfp4 ? bytes & 0x7f7f7f7f : bytes >> 8 * slice;
  }
};

template <Tiling C, class Loader>
class Mainloop {
  using Weights = typename Loader::Decoder;
  using Tokens = typename Loader::Activations;
  static constexpr Kind kKind = Weights::kKind;
  static constexpr int kTileSlices = slices_of(kKind), kSliceBlocks = blocks_of(kKind) / kTileSlices;

 public:
  static constexpr float kSumScale = 1.f;
  static constexpr bool kScalesRows = false;

  template <int kWidth>
  __forceinline__ static void multiply(const Loader& loader, typename Loader::Ring& ring, const Patch<C>& patch,
                                       Accumulator<kWidth> (&sums)[C.group_tiles]) {
    const int first_tile = patch.channel_group * C.group_tiles;
    static_for<C.group_tiles>([&](int tile) { sums[tile] = {}; });
#pragma unroll 1
    for (int step = 0; step < ring.steps(); ++step) {
      typename Loader::Stage& stage = ring.acquire();
      typename Weights::Tile::Share shares[C.group_tiles][C.depth];
      static_for<C.depth * C.group_tiles>([&](int i) {
        const int k_tile = i / C.group_tiles, tile = i % C.group_tiles;
        shares[tile][k_tile] = stage.weights[first_tile + tile][k_tile].share(warpgroup_thread());
      });
      ring.refill();
      static_for<C.depth * kTileSlices / 2>([&](int i) { add_two_slices(sums, stage.activations, shares, 2 * i); });
    }
    if constexpr (kKind == Kind::kNvfp4) scale_tokens(sums, loader.x.token_scales, patch);
  }

 private:
  // One load of activations serves both.
  template <int kWidth>
  __forceinline__ static void add_two_slices(Accumulator<kWidth> (&sums)[C.group_tiles], typename Tokens::Stage& x,
                                             const auto& shares, int first_slice) {
    Fragment weights[2][C.group_tiles];
    u32 weight_scales[2][C.group_tiles];
    static_for<2 * C.group_tiles>([&](int n) {
      const int tile = n / 2, slice = first_slice + n % 2;
      weights[n % 2][tile] = Weights::codes(shares[tile][slice / kTileSlices], slice % kTileSlices);
      weight_scales[n % 2][tile] = Weights::scales(shares[tile][slice / kTileSlices], slice % kTileSlices);
    });
    const Anchor first = x.piece(lane() % 8, 2 * first_slice + lane() / 8);
    static_for<kWidth / kQuadTokens>([&](int quad) {
      const auto codes = load_matrices(first + quad * kQuadTokens * Tokens::kRowBytes);
      const auto scales = x.scales[quad * kQuadTokens + lane() / 4];
      static_for<2>([&](int i) {
        const int block = (first_slice + i) * kSliceBlocks;
        Pair<u32> tokens{codes[2 * i], codes[2 * i + 1]};
        u32 token_scales = scales[block / 4] >> block % 4 * 8;
        if constexpr (kKind == Kind::kNvfp4) move_signs(token_scales, tokens);
        static_for<C.group_tiles>([&](int tile) {
          scaled_mma<kKind, Weights::kElement, Tokens::kElement>(sums[tile].values + 4 * quad, weights[i][tile], tokens,
                                                                 weight_scales[i][tile], token_scales);
        });
      });
    });
  }

  // From E4M3 scales into the codes of their blocks, each of which is one word of two lanes.
  static void move_signs(u32& scales, Pair<u32>& codes) {
    static_for<2>([&](int half) {
      const u32 block = 2 * half + lane() % 4 / 2;
      codes[half] ^= permute_bytes(scales, 0, (8 + block) * 0x1111) & 0x88888888;
    });
    scales &= 0x7f7f7f7f;
  }

  // Past the last token any will do: the writer drops those results.
  template <int kWidth>
  __forceinline__ static void scale_tokens(Accumulator<kWidth> (&sums)[C.group_tiles], const float* token_scales,
                                           const Patch<C>& patch) {
    const float* scales = token_scales + first_row_of(patch.problem, patch.work);
    const int last = patch.work.end_token - patch.work.token - 1;
    static_for<kWidth / 4>([&](int i) {
      const int quad = i / 2, token = i % 2;
      const float scale = __ldg(scales + min(quad * kQuadTokens + first_token() + token, last));
      static_for<2 * C.group_tiles>([&](int n) { sums[n / 2].values[4 * quad + 2 * (n % 2) + token] *= scale; });
    });
  }
};

}  // namespace jbs::sm120
