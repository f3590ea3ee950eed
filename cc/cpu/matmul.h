// Float32 activations times a prepared weight of any format. jax_blockscale/array/layouts.py defines the
// bfloat16 layout; the values of codes and scale bytes arrive as tables, so no format is named here.
#pragma once

#include <cstdint>
#include <vector>

namespace jbs::cpu {

constexpr int64_t kTileChannels = 64;
constexpr int64_t kTileDepth = 64;

// Tokens that meet one matrix, or none.
struct TokenBlock {
  static constexpr int64_t kNoMatrix = -1;

  int64_t batch, matrix, first_token, tokens;
};

struct Matmul {
  int64_t batch, matrices, runs, tokens, channels, k_tiles;
  bool x_is_batched;  // else one x meets every weight
  int element_bits;
  int tile_scales;  // scale bytes per channel in a tile; 0 where the scales are floats
  int64_t float_scales_per_row, tiles_per_float_scale;

  const float* x;  // [batch or 1, tokens, k_tiles * 64], each 64 in fragment order
  const uint8_t* tiles;
  const float* float_scales;      // [matrices, channels, float_scales_per_row]
  const float* row_scales;        // [matrices, channel_tiles() * 64]
  const float* code_values;       // [1 << element_bits]
  const float* scale_values;      // [256]
  const float* bias;              // [matrices, channels]
  const int32_t* bounds;          // [batch, runs + 1], rising. Tokens outside them give zeros.
  const int32_t* first_matrices;  // [batch]: what the first run meets. Each other meets the next.
  const int32_t* spans;           // [batch, 2]: the tiles of K at which it starts and ends. An empty one gives zeros.
  float* out;                     // [batch, tokens, channels]

  int64_t channel_tiles() const { return (channels + kTileChannels - 1) / kTileChannels; }
  int64_t first_k_tile(int64_t index) const { return spans[2 * index]; }
  int64_t end_k_tile(int64_t index) const { return spans[2 * index + 1]; }
  int64_t code_bytes() const { return kTileChannels * kTileDepth * element_bits / 8; }
  int64_t tile_bytes() const { return code_bytes() + kTileChannels * tile_scales; }

  // A task is a block by a channel tile. Tasks write disjoint outputs, and each sums in a fixed order: the thread
  // count changes no bit.
  std::vector<TokenBlock> Blocks() const;
  void Run(const TokenBlock& block, int64_t channel_tile) const;
};

}  // namespace jbs::cpu
