// This header is the mainloop for bfloat16 activations by a weight of any format, which is decoded in registers.
//
// The order of K does not matter, so long as both operands use the same order. So a lane takes 32 consecutive values,
// which share their scales, and gives 8 of them to each of four MFMAs.
#pragma once

#include "gfx950/decoder.cuh"
#include "gfx950/matmul/scheduler.cuh"

namespace jbs::gfx950 {

// Each activation is the sum of `kTerms` bfloat16 values. A row of x interleaves the terms, 64 values of K at a time.
template <Tiling C, Encoding W, class Scale, int kTerms>
struct DecodingMainloop {
  using Mma = Mfma<C.mma>;
  // A code times a float32 scale would not be exact in bfloat16, so such a scale multiplies each K tile's partial
  // accumulators instead.
  static constexpr bool kPromotes = kSame<Scale, float32>;
  static constexpr int kScaleBytes = kSame<Scale, float8_e4m3fn> ? 8 : 4;

  Matrix x_values, w_codes, w_scales;

  struct Stage {
    LdsTile<C.block_m, 2 * kBlockK * kTerms> x;
    LdsTile<C.block_n, kBlockK * W.bits / 8> codes;
    LdsTile<C.block_n, kScaleBytes> scales;
  };
  static constexpr int kCopies = decltype(Stage::x)::copies(C.waves()) + decltype(Stage::codes)::copies(C.waves()) +
                                 decltype(Stage::scales)::copies(C.waves());

  __forceinline__ void fill(Stage& stage, Window x, Window w) const {
    stage.x.template fetch<C.waves()>(x_values, x);
    stage.codes.template fetch<C.waves()>(w_codes, w);
    stage.scales.template fetch<C.waves()>(w_scales, w);
  }

  __forceinline__ static void multiply(const Stage& stage, WaveTile<C>& tile) {
    if constexpr (kPromotes) {
      // Accumulate this K tile on its own.
      WaveTile<C> partial{};
      accumulate(stage, partial);

      // Promote: scale the partial accumulators, and add them to the wave's tile.
      tile.for_each([&](int i, int j) {
        static_for<Mma::kAccumulators>([&](int index) {
          const float scale = from_bits(stage.scales.template read<4>(tile.first_n(i) + Mma::a_row(index), 0)[0]);
          tile.acc[i][j][index] = fmaf(partial.acc[i][j][index], scale, tile.acc[i][j][index]);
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
      static_for<4>([&](auto mma) { multiply_eight<8 * mma.value>(stage, k, tile); });
    }
  }

  // Multiplies the lane's eight values of K from `k + kFirst` on, for every MFMA of the wave's tile.
  template <int kFirst>
  __forceinline__ static void multiply_eight(const Stage& stage, u32 k, WaveTile<C>& tile) {
    static_for<C.n_mmas()>([&](int i) {
      // Decode the weight's fragment, once for all of M.
      const int row = tile.first_n(i) + Mma::row();
      const auto codes = stage.codes.template read<4 * W.bits>(row, k / 8 * W.bits);
      const auto w = __builtin_bit_cast(Dwordx4, decode_eight<W, kFirst>(codes, scale_of(stage, row, k + kFirst)));

      // Issue the MFMAs, for each term of x.
      static_for<kTerms>([&](int term) {
        const u32 vector = (k / 64 * kTerms + term) * 8 + (k % 64 + kFirst) / 8;
        static_for<C.m_mmas()>([&](int j) {
          tile.acc[i][j] =
              Mma::multiply_bfloat16(w, stage.x.read_vector(tile.first_m(j) + Mma::row(), vector), tile.acc[i][j]);
        });
      });
    });
  }

  // Returns the factor by which a row's codes at `k` are multiplied as they are decoded.
  // jax_blockscale/backends/rocm/matmul/operands.py moves the rest of each scale into a factor for the whole row, which
  // the epilogue applies.
  __forceinline__ static float scale_of(const Stage& stage, int row, u32 k) {
    if constexpr (kPromotes) {
      return 0.5f / (1 << W.max_exponent);  // so that the accumulators have the range of the activations
    } else if constexpr (kSame<Scale, float8_e4m3fn>) {
      return widen(Scale{u8(stage.scales.template read<4>(row, k / 64 * 4)[0] >> k / 16 % 4 * 8)});
    } else {
      const u8 byte = stage.scales.template read<4>(row, 0)[0] >> k / 32 * 8;
      return byte == 0 ? 0 : widen(Scale{byte});  // zero marks a block that is too far below its row's largest
    }
  }
};

}  // namespace jbs::gfx950
