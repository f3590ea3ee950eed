// This file defines the compile-time shape of the B200's matmul kernel, in the terms of common/matmul/config.cuh.
//
// The weight is the MMA's A operand, so each lane of tensor memory is one n, and each column is one m. A *scale block*
// is the 16 or 32 codes along K that share a scale.
#pragma once

#include "common/format/codes.cuh"
#include "common/matmul/config.cuh"
#include "sm100/instructions.cuh"

namespace jbs::sm100 {

using namespace matmul;

constexpr int kLanes = 128;  // the lanes of tensor memory, and so the N of one CTA

enum class Side { kWeights, kActivations };

// `OperandFormats` describes the two quantized operands, which have the same kind of scales.
struct OperandFormats {
  Encoding weights, activations;
  int block;  // the length of a scale block

  constexpr Kind kind() const {
    return block == 16 ? Kind::kNvf4 : weights.bits == 4 && activations.bits == 4 ? Kind::kMxf4 : Kind::kMxf8f6f4;
  }
  // Returns the bits that a code takes in shared memory. TMA spreads narrower codes out to this width, with padding.
  constexpr int container_bits() const { return kind() == Kind::kMxf8f6f4 ? 8 : 4; }
  constexpr int mma_k() const { return 8 * kSliceBytes / container_bits(); }
  constexpr bool has_signed_scales() const { return kind() == Kind::kNvf4; }
};

// A `ScaleTile` holds four scales for each of 128 rows, in the order in which one copy takes them to tensor memory.
struct alignas(16) ScaleTile {
  static constexpr int kRows = 128, kBlocks = 4, kColumns = 4;

  u32 words[32][kColumns];

  u32& of_row(int row) { return words[row % 32][row / 32]; }
};

// A `Config` is a `Tiling` in which `warpgroups_n` counts the CTAs that share each MMA: one, or a *pair*.
struct Config : Tiling {
  int accumulators;  // accumulator tiles in tensor memory; with two, the epilogue overlaps the next tile's MMAs
  OperandFormats formats;

  constexpr int blocks() const { return warpgroups_n; }               // the CTAs of a cluster
  constexpr int mmas() const { return block_k() / formats.mma_k(); }  // the MMAs of a stage
  constexpr int row_bytes() const { return mmas() * kSliceBytes; }    // the codes of one row in a stage

  // Each CTA of a pair holds the codes of half of x's rows (`loaded_rows`), but the scales of all of them (`rows`).
  constexpr int rows(Side side) const { return side == Side::kWeights ? kLanes : block_m; }
  constexpr int loaded_rows(Side side) const { return side == Side::kWeights ? kLanes : block_m / blocks(); }

  // A stage's scale tiles are numbered down the rows first.
  constexpr int row_tiles(Side side) const { return ceil_div(rows(side), ScaleTile::kRows); }
  constexpr int k_scale_tiles() const { return block_k() / formats.block / ScaleTile::kBlocks; }
  constexpr int scale_tiles(Side side) const { return k_scale_tiles() * row_tiles(side); }
};

// The epilogue takes a CTA's accumulators in *subtiles* of 32 rows of M, and its two warpgroups take alternate n8
// fragments of each. The generated source checks the rows and the number of warps against Python's `EPILOGUE_TILE`.
constexpr Tiling kEpilogueTile{.block_m = 32,
                               .warpgroups_n = 1,
                               .wg_n_tiles = kLanes / kTileN,
                               .warpgroups_k = 2,
                               .chunk_fragments = 2,
                               .is_in_tensor_memory = true};
constexpr int kEpilogueWarps = 4 * kEpilogueTile.consumers();

}  // namespace jbs::sm100
