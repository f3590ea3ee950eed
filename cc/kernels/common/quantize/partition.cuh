// This file defines how the quantize and dequantize kernels share out a batch of matrices.
//
// A *row* runs along the blocked axis, and a *column* is a position in a row. A CTA takes a *tile* of some rows by 128
// columns, and each thread a *run* of adjacent values in one row. The *plain* array is the one that is not quantized.
// It may be transposed in memory, but the packed array never is.
#pragma once

#include "common/format/codes.cuh"
#include "common/util/vector.cuh"

namespace jbs {

constexpr int kTileLength = 128;

// A `Partition` is a kernel's compile-time shape. The generated source sets its fields by name, in
// jax_blockscale/backends/gpu/quantize.py.
struct Partition {
  Encoding element;
  int block, block_rows, run, rows;  // a `block` of zero is a whole row
  bool is_transposed, is_aligned, scales_by_block;

  constexpr int row_threads() const { return kTileLength / run; }
  constexpr int threads() const { return rows * row_threads(); }
  constexpr int block_of(int column) const { return block == 0 ? 0 : column / larger(block, 1); }
};

// `Matrices` holds a kernel's run-time sizes.
struct Matrices {
  int rows, length;
  int capacity, blocks;                // codes, and scales, in a row of the packed array
  int row_tiles, length_tiles, tiles;  // tiles down a matrix, along a row, and in the whole batch
};

// A `TileOrigin` is the position of a tile's first value.
struct TileOrigin {
  u32 matrix;
  int row, column;
};

// Returns the origin of a CTA's tile. CTAs that run together take tiles that are adjacent in the packed array.
template <Partition P>
inline TileOrigin origin_of(const Matrices& m, u32 block) {
  const u32 row_tile = block / m.length_tiles;
  return {row_tile / m.row_tiles, int(row_tile % m.row_tiles * P.rows), int(block % m.length_tiles * kTileLength)};
}

template <Partition P>
inline u64 plain_offset(const Matrices& m, u32 matrix, int row, int column) {
  return P.is_transposed ? (u64(matrix) * m.length + column) * m.rows + row
                         : (u64(matrix) * m.rows + row) * m.length + column;
}

template <Partition P>
inline u64 codes_offset(const Matrices& m, u32 matrix, int row, int column) {
  return ((u64(matrix) * m.rows + row) * m.capacity + column) / 8 * P.element.bits;
}

template <Partition P>
inline u64 scale_offset(const Matrices& m, u32 matrix, int row, int column) {
  if (P.scales_by_block) return (u64(matrix) * m.blocks + P.block_of(column)) * m.rows + row;
  return (u64(matrix) * ceil_div(m.rows, P.block_rows) + u32(row) / P.block_rows) * m.blocks + P.block_of(column);
}

}  // namespace jbs
