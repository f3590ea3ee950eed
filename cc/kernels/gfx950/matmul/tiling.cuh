// This header defines how a matmul is tiled: into a tile for each block, within that one for each wave, and within that
// one for each MFMA.
//
// The weight is the MFMA's operand a and x is its operand b, so a lane's accumulators are consecutive columns (N) of
// one row (M) of the output.
#pragma once

#include "common/util/meta.cuh"
#include "gfx950/instructions.cuh"

namespace jbs::gfx950 {

constexpr int kBlockK = 128;  // the length of a K tile, which is what one pipeline stage holds

// A `Tiling` is a kernel's compile-time configuration, which jax_blockscale/backends/rocm/matmul/config.py chooses.
struct Tiling {
  int block_m, block_n;  // a block's tile
  int wave_m, wave_n;    // a wave's tile
  int mma;               // the side of an MFMA's tile: 16 or 32
  int stages;            // the pipeline's stages in LDS

  constexpr int waves() const { return block_m / wave_m * (block_n / wave_n); }
  constexpr int threads() const { return waves() * kLanes; }
  constexpr int m_mmas() const { return wave_m / mma; }
  constexpr int n_mmas() const { return wave_n / mma; }
};

// A `WaveTile` holds the accumulators of one wave's part of the block's tile.
template <Tiling C>
struct WaveTile {
  static_assert(C.block_m % C.wave_m == 0 && C.block_n % C.wave_n == 0);
  static_assert(C.wave_m % C.mma == 0 && C.wave_n % C.mma == 0);

  typename Mfma<C.mma>::Accumulators acc[C.n_mmas()][C.m_mmas()];

  // These return the row and the column of the block's tile at which the wave's MFMA number `mma` starts.
  static int first_m(int mma) { return wave() % (C.block_m / C.wave_m) * C.wave_m + mma * C.mma; }
  static int first_n(int mma) { return wave() / (C.block_m / C.wave_m) * C.wave_n + mma * C.mma; }

  // Calls `visit(i, j)` for each MFMA, with i along N and j along M.
  __forceinline__ static void for_each(auto visit) {
    static_for<C.n_mmas() * C.m_mmas()>([&](int i) { visit(i / C.m_mmas(), i % C.m_mmas()); });
  }
};

}  // namespace jbs::gfx950
