// This header is the mainloop for two MX operands. The scaled MFMA takes their codes and E8M0 scales as they are, so
// nothing is decoded. In this file, a block of K is an MX block of 32 values, and a K tile has four.
#pragma once

#include "gfx950/decoder.cuh"
#include "gfx950/matmul/scheduler.cuh"

namespace jbs::gfx950 {

// A `ScaledTile` holds one operand's codes and scales for one K tile.
template <Tiling C, Encoding E, int kRows>
struct ScaledTile {
  static_assert(!E.is_integer);
  using Mma = Mfma<C.mma>;

  LdsTile<kRows, kBlockK * E.bits / 8> codes;
  LdsTile<kRows, 4> scales;

  static constexpr int kCopies = decltype(codes)::copies(C.waves()) + decltype(scales)::copies(C.waves());

  __forceinline__ void fetch(Matrix from_codes, Matrix from_scales, Window window) {
    codes.template fetch<C.waves()>(from_codes, window);
    scales.template fetch<C.waves()>(from_scales, window);
  }

  // Returns the lane's fragment for the MFMA that starts at row `first_row` and at block `first_block` of K.
  __forceinline__ Codes codes_at(int first_row, int first_block) const {
    const int row = first_row + Mma::row();
    if constexpr (E.bits == 8) {
      return codes.read_codes(row, 2 * first_block + Mma::group(), Mma::kGroups);
    } else {
      const auto block = codes.template read<4 * E.bits>(row, (first_block + Mma::group()) * 4 * E.bits);
      Codes registers{};
      static_for<E.bits>([&](int i) { registers[i] = block[i]; });
      return registers;
    }
  }

  // Returns a word whose byte b is the lane's scale for the MFMA that starts at block b of K.
  __forceinline__ u32 scales_at(int first_row) const {
    return scales.template read<4>(first_row + Mma::row(), 0)[0] >> 8 * Mma::group();
  }
};

template <Tiling C, Encoding X, Encoding W>
struct ScaledMainloop {
  using Mma = Mfma<C.mma>;

  Matrix x_codes, x_scales, w_codes, w_scales;

  struct Stage {
    ScaledTile<C, X, C.block_m> x;
    ScaledTile<C, W, C.block_n> w;
  };
  static constexpr int kCopies = decltype(Stage::x)::kCopies + decltype(Stage::w)::kCopies;

  __forceinline__ void fill(Stage& stage, Window x, Window w) const {
    stage.x.fetch(x_codes, x_scales, x);
    stage.w.fetch(w_codes, w_scales, w);
  }

  // Issues one K tile's MFMAs. Each MFMA covers `Mma::kGroups` blocks of K.
  __forceinline__ static void multiply(const Stage& stage, WaveTile<C>& tile) {
    static_for<4 / Mma::kGroups>([&](auto slice) {
      constexpr int kBlock = slice.value * Mma::kGroups;
      tile.for_each([&](int i, int j) {
        const int w_row = tile.first_n(i), x_row = tile.first_m(j);
        tile.acc[i][j] = Mma::template multiply_scaled<code_format(W), code_format(X), kBlock>(
            stage.w.codes_at(w_row, kBlock), stage.w.scales_at(w_row), stage.x.codes_at(x_row, kBlock),
            stage.x.scales_at(x_row), tile.acc[i][j]);
      });
    });
  }
};

}  // namespace jbs::gfx950
