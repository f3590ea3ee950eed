// This header declares the CPU matmul: plain or mxint8 activations x, [M, K], times a prepared weight of any format.
// One description covers the dense, M-grouped (ragged) and K-grouped (segmented) cases.
//
// It runs in two phases. `Pack` first converts every row of x to the form that the microkernel reads (packing.cc).
// `Run` then multiplies one block of rows by one N tile (matmul.cc). microkernel.h describes the tiles.
#pragma once

#include <cstdint>
#include <vector>

#include "cc/cpu/isa.h"
#include "cc/cpu/microkernel.h"

namespace jbs::cpu {

// A `RowBlock` is consecutive rows of x that use the same weight matrix. Rows with `kNoMatrix` give zeros.
struct RowBlock {
  static constexpr int64_t kNoMatrix = -1;

  int64_t batch, matrix, first_row, rows;
};

// A `RowInfo` is what packing learns about one row of x.
struct RowInfo {
  double scale;             // the factor that packing left out, which multiplies the row's accumulators
  bool is_extreme;          // whether a value is too large or too small to multiply a code before its scale
  bool has_digits = false;  // whether the row is also packed as `DigitTile`s
};

struct Matmul {
  const Isa* isa;
  int64_t batch, matrices, groups, m, k, n, k_tiles;
  bool x_is_batched;  // false if the whole batch shares one x
  WeightFormat format;

  // x is [batch or 1, m, k] of `dtype`. If `x_scales` is not null, x is instead mxint8 codes, in whole blocks.
  const void* x;
  Dtype dtype;
  const uint8_t* x_scales;
  const uint8_t* tiles;           // [matrices, n_tiles(), k_tiles, format.tile_bytes()]
  const float* float_scales;      // [matrices, n, format.float_scales_per_row]
  const float* row_scales;        // [matrices, n_tiles() * 64]
  const float* bias;              // [matrices, n], or null
  const int32_t* bounds;          // [batch, groups + 1]: the groups' sorted row bounds. Other rows give zeros.
  const int32_t* first_matrices;  // [batch]: the matrix of group 0. Group g uses the g-th after it.
  const int32_t* spans;           // [batch, 2]: the first and end K tiles. An empty span gives zeros.
  float* out;                     // [batch, m, n]

  // Whether a kernel for bfloat16 activations may round an integer format's decoded weights to bfloat16.
  bool may_round_weight = false;

  // The caller provides this scratch memory: `packed_bytes()` bytes, and a `RowInfo` for each of `x_rows()`.
  uint8_t* packed = nullptr;
  RowInfo* row_info = nullptr;

  int64_t n_tiles() const { return (n + kTileN - 1) / kTileN; }
  int64_t first_k_tile(int64_t index) const { return spans[2 * index]; }
  int64_t end_k_tile(int64_t index) const { return spans[2 * index + 1]; }
  int64_t x_rows() const { return (x_is_batched ? batch : 1) * m; }

  // Every row of x must be packed before any `Run`. The packed array is [batch or 1, k_tiles, padded_m()].
  PackedForm form() const;
  int64_t padded_m() const;
  int64_t packed_bytes() const;
  uint8_t* Packed(PackedForm, int64_t row) const;
  void Pack(int64_t row) const;

  // A task is one row block by one N tile. Tasks write disjoint outputs and each accumulates in a fixed order, so the
  // result does not depend on the number of threads.
  std::vector<RowBlock> Blocks() const;
  void Run(const RowBlock& block, int64_t n_tile) const;
};

}  // namespace jbs::cpu
