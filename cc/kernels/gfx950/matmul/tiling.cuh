// How a product is cut up: into a tile for each block, each wave and each MFMA.
#pragma once

#include "common/util/meta.cuh"
#include "gfx950/instructions.cuh"

namespace jbs::gfx950 {

constexpr int kStepDepth = 128;  // of K, in one stage

// Mirrors jax_blockscale/backends/rocm/matmul/config.py. Weights are the MFMA's a, so a lane's sums are neighbouring
// channels of one token.
struct Tiling {
  int tokens, channels, wave_tokens, wave_channels, mma, stages;

  constexpr int waves() const { return tokens / wave_tokens * (channels / wave_channels); }
  constexpr int threads() const { return waves() * kLanes; }
  constexpr int token_mmas() const { return wave_tokens / mma; }
  constexpr int channel_mmas() const { return wave_channels / mma; }
};

// A wave's part of its block's tile.
template <Tiling C>
struct WaveTile {
  static_assert(C.tokens % C.wave_tokens == 0 && C.channels % C.wave_channels == 0);
  static_assert(C.wave_tokens % C.mma == 0 && C.wave_channels % C.mma == 0);

  typename Mfma<C.mma>::Sums sums[C.channel_mmas()][C.token_mmas()];

  // Where each MFMA starts in the block's tile.
  static int token(int mma) { return wave() % (C.tokens / C.wave_tokens) * C.wave_tokens + mma * C.mma; }
  static int channel(int mma) { return wave() / (C.tokens / C.wave_tokens) * C.wave_channels + mma * C.mma; }

  __forceinline__ static void for_each(auto visit) {
    static_for<C.channel_mmas() * C.token_mmas()>([&](int i) { visit(i / C.token_mmas(), i % C.token_mmas()); });
  }
};

}  // namespace jbs::gfx950
