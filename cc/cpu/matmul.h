// Plain or mxint8 activations times a prepared weight of any format.
#pragma once

#include <cstdint>
#include <vector>

#include "cc/cpu/isa.h"
#include "cc/cpu/microkernel.h"

namespace jbs::cpu {

// Tokens that meet one matrix, or none.
struct RowBlock {
  static constexpr int64_t kNoMatrix = -1;

  int64_t batch, matrix, first_row, rows;
};

// What packing finds out about a token.
struct RowInfo {
  double scale;             // of its sums
  bool is_extreme;          // it has values that must not meet an unscaled code
  bool has_digits = false;  // it is packed in that form too
};

struct Matmul {
  const Isa* isa;
  int64_t batch, matrices, groups, m, k, n, k_tiles;
  bool x_is_batched;  // else one x meets every weight
  WeightFormat format;

  // [batch or 1, tokens, depth] of `dtype`, or with `x_scales`, mxint8 codes in whole blocks.
  const void* x;
  Dtype dtype;
  const uint8_t* x_scales;
  const uint8_t* tiles;
  const float* float_scales;      // [matrices, channels, format.float_scales_per_row]
  const float* row_scales;        // [matrices, n_tiles() * 64]
  const float* bias;              // [matrices, channels], or null
  const int32_t* bounds;          // [batch, runs + 1], rising. Tokens outside them give zeros.
  const int32_t* first_matrices;  // [batch]: what the first run meets. Each other meets the next.
  const int32_t* spans;           // [batch, 2]: the tiles of K at which it starts and ends. An empty one gives zeros.
  float* out;                     // [batch, tokens, channels]

  // Scratch memory, of `packed_bytes()` and for each of `x_rows()`.
  uint8_t* packed = nullptr;
  RowInfo* row_info = nullptr;

  int64_t n_tiles() const { return (n + kTileN - 1) / kTileN; }
  int64_t first_k_tile(int64_t index) const { return spans[2 * index]; }
  int64_t end_k_tile(int64_t index) const { return spans[2 * index + 1]; }
  int64_t x_rows() const { return (x_is_batched ? batch : 1) * m; }

  // Every row of x is packed before anything runs, as [batch or 1, tiles, padded tokens]. See packing.cc.
  PackedForm form() const;
  int64_t padded_m() const;
  int64_t packed_bytes() const;
  uint8_t* Packed(PackedForm, int64_t row) const;
  void Pack(int64_t row) const;

  // A task is a block by a channel tile. Tasks write disjoint outputs, and each sums in a fixed order: the thread
  // count changes no bit.
  std::vector<RowBlock> Blocks() const;
  void Run(const RowBlock& block, int64_t n_tile) const;
};

}  // namespace jbs::cpu
