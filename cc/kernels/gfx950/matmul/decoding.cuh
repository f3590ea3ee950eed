// The mainloop for bfloat16 activations by a weight of any format, which is decoded in registers.
//
// The order of K does not matter so long as both operands have the same. So a lane takes 32 neighbouring values, which
// share their scales, and gives 8 of them to each of four MFMAs.
#pragma once

#include "gfx950/decoder.cuh"
#include "gfx950/matmul/scheduler.cuh"

namespace jbs::gfx950 {

// `kTerms` bfloat16 values add up to an activation, and lie in turns of 64.
template <Tiling C, Encoding W, class Scale, int kTerms>
struct DecodingMainloop {
  using Mma = Mfma<C.mma>;
  // A float32 scale would not be exact in bfloat16, so it multiplies each step's sums.
  static constexpr bool kScalesSums = kSame<Scale, float32>;
  static constexpr int kScaleBytes = kSame<Scale, float8_e4m3fn> ? 8 : 4;

  Matrix x_values, w_codes, w_scales;

  struct Stage {
    LdsTile<C.tokens, 2 * kStepDepth * kTerms> x;
    LdsTile<C.channels, kStepDepth * W.bits / 8> codes;
    LdsTile<C.channels, kScaleBytes> scales;
  };
  static constexpr int kCopies = decltype(Stage::x)::copies(C.waves()) + decltype(Stage::codes)::copies(C.waves()) +
                                 decltype(Stage::scales)::copies(C.waves());

  __forceinline__ void fill(Stage& stage, Window x, Window w) const {
    stage.x.template fetch<C.waves()>(x_values, x);
    stage.codes.template fetch<C.waves()>(w_codes, w);
    stage.scales.template fetch<C.waves()>(w_scales, w);
  }

  __forceinline__ static void multiply(const Stage& stage, WaveTile<C>& tile) {
    if constexpr (kScalesSums) {
      WaveTile<C> step{};
      accumulate(stage, step);
      tile.for_each([&](int i, int j) {
        static_for<Mma::kSums>([&](int sum) {
          const float scale = from_bits(stage.scales.template read<4>(tile.channel(i) + Mma::line_of_sum(sum), 0)[0]);
          tile.sums[i][j][sum] = fmaf(step.sums[i][j][sum], scale, tile.sums[i][j][sum]);
        });
      });
    } else {
      accumulate(stage, tile);
    }
  }

 private:
  __forceinline__ static void accumulate(const Stage& stage, WaveTile<C>& tile) {
#pragma nounroll
    for (int first_block = 0; first_block < 4; first_block += Mma::kGroups) {
      const int k = 32 * (first_block + Mma::group());
      static_for<4>([&](auto turn) { multiply_eight<8 * turn.value>(stage, k, tile); });
    }
  }

  // The lane's values from `k + kFirst` on.
  template <int kFirst>
  __forceinline__ static void multiply_eight(const Stage& stage, u32 k, WaveTile<C>& tile) {
    static_for<C.channel_mmas()>([&](int i) {
      const int row = tile.channel(i) + Mma::line();
      const auto codes = stage.codes.template read<4 * W.bits>(row, k / 8 * W.bits);
      const auto w = __builtin_bit_cast(Piece, decode_eight<W, kFirst>(codes, scale_of(stage, row, k + kFirst)));
      static_for<kTerms>([&](int term) {
        const u32 piece = (k / 64 * kTerms + term) * 8 + (k % 64 + kFirst) / 8;
        static_for<C.token_mmas()>([&](int j) {
          tile.sums[i][j] = Mma::of_bfloat16(w, stage.x.piece(tile.token(j) + Mma::line(), piece), tile.sums[i][j]);
        });
      });
    });
  }

  // jax_blockscale/backends/rocm/matmul/operands.py leaves the rest of each scale to a factor for the whole row.
  __forceinline__ static float scale_of(const Stage& stage, int row, u32 k) {
    if constexpr (kScalesSums) {
      return 0.5f / (1 << W.max_exponent);  // so that sums have the range of the activations
    } else if constexpr (kSame<Scale, float8_e4m3fn>) {
      return widen(Scale{u8(stage.scales.template read<4>(row, k / 64 * 4)[0] >> k / 16 % 4 * 8)});
    } else {
      const u8 byte = stage.scales.template read<4>(row, 0)[0] >> k / 32 * 8;
      return byte == 0 ? 0 : widen(Scale{byte});  // zero marks a block too far below its row's largest
    }
  }
};

}  // namespace jbs::gfx950
