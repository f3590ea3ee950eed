// What the B200's matmul kernel is built for. Weights are the MMA's A operand, and tokens its columns.
#pragma once

#include "common/format/codes.cuh"
#include "common/matmul/config.cuh"
#include "sm100/instructions.cuh"

namespace jbs::sm100 {

using namespace matmul;

constexpr int kLanes = 128;  // of tensor memory, and so the channels of one block

enum class Side { kWeights, kActivations };

struct OperandFormats {
  Encoding weights, activations;
  int block;

  constexpr Kind kind() const {
    return block == 16 ? Kind::kNvf4 : weights.bits == 4 && activations.bits == 4 ? Kind::kMxf4 : Kind::kMxf8f6f4;
  }
  // In shared memory. TMA spreads narrower codes out to this.
  constexpr int container_bits() const { return kind() == Kind::kMxf8f6f4 ? 8 : 4; }
  constexpr int mma_k() const { return 8 * kSliceBytes / container_bits(); }
  constexpr bool has_signed_scales() const { return kind() == Kind::kNvf4; }
};

// Four scales of each of 128 rows, in the order that one copy takes them to tensor memory.
struct alignas(16) ScaleTile {
  static constexpr int kRows = 128, kBlocks = 4, kColumns = 4;

  u32 words[32][kColumns];

  u32& of_row(int row) { return words[row % 32][row / 32]; }
};

// Mirrors Config in jax_blockscale/backends/cuda/sm100/matmul/config.py, which explains each field.
struct Config : Tiling {
  int accumulators;
  OperandFormats formats;

  constexpr int blocks() const { return warpgroups_n; }
  constexpr int mmas() const { return block_k() / formats.mma_k(); }
  constexpr int row_bytes() const { return mmas() * kSliceBytes; }

  // A pair's blocks each hold half of the tokens' codes, but all of their scales.
  constexpr int rows(Side side) const { return side == Side::kWeights ? kLanes : block_m; }
  constexpr int loaded_rows(Side side) const { return side == Side::kWeights ? kLanes : block_m / blocks(); }

  // A stage's scale tiles are numbered down the rows first.
  constexpr int row_tiles(Side side) const { return ceil_div(rows(side), ScaleTile::kRows); }
  constexpr int k_scale_tiles() const { return block_k() / formats.block / ScaleTile::kBlocks; }
  constexpr int scale_tiles(Side side) const { return k_scale_tiles() * row_tiles(side); }
};

// The epilogue goes through a block's sums a slice of tokens at a time, whose quads two warpgroups take in turn.
// Mirrors SLICE in config.py.
constexpr Tiling kEpilogueTile{.block_m = 32,
                               .warpgroups_n = 1,
                               .wg_n_tiles = kLanes / kTileN,
                               .warpgroups_k = 2,
                               .chunk_fragments = 2,
                               .is_in_tensor_memory = true};
constexpr int kEpilogueWarps = 4 * kEpilogueTile.consumers();

}  // namespace jbs::sm100
