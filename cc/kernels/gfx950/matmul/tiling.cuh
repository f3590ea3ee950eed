// How a product is cut up: into a tile for each block, each wave and each MFMA.
#pragma once

#include "common/util/meta.cuh"
#include "gfx950/instructions.cuh"

namespace jbs::gfx950 {

constexpr int kBlockK = 128;  // of K, in one stage

// Mirrors jax_blockscale/backends/rocm/matmul/config.py. Weights are the MFMA's a, so a lane's sums are neighbouring
// channels of one token.
struct Tiling {
  int block_m, block_n, wave_m, wave_n, mma, stages;

  constexpr int waves() const { return block_m / wave_m * (block_n / wave_n); }
  constexpr int threads() const { return waves() * kLanes; }
  constexpr int m_mmas() const { return wave_m / mma; }
  constexpr int n_mmas() const { return wave_n / mma; }
};

// A wave's part of its block's tile.
template <Tiling C>
struct WaveTile {
  static_assert(C.block_m % C.wave_m == 0 && C.block_n % C.wave_n == 0);
  static_assert(C.wave_m % C.mma == 0 && C.wave_n % C.mma == 0);

  typename Mfma<C.mma>::Accumulators acc[C.n_mmas()][C.m_mmas()];

  // Where each MFMA starts in the block's tile.
  static int first_m(int mma) { return wave() % (C.block_m / C.wave_m) * C.wave_m + mma * C.mma; }
  static int first_n(int mma) { return wave() / (C.block_m / C.wave_m) * C.wave_n + mma * C.mma; }

  __forceinline__ static void for_each(auto visit) {
    static_for<C.n_mmas() * C.m_mmas()>([&](int i) { visit(i / C.m_mmas(), i % C.m_mmas()); });
  }
};

}  // namespace jbs::gfx950
