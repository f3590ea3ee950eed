// How the kernels that quantize and dequantize share out their matrices. A block takes some rows by 128 of the
// blocked axis, and each thread a run of neighbouring values in one row.
#pragma once

#include "common/format/codes.cuh"
#include "common/util/vector.cuh"

namespace jbs {

constexpr int kTileLength = 128;

// Mirrors Sweep in jax_blockscale/backends/gpu/quantize.py, which explains each field.
struct Partition {
  Encoding element;
  int block, block_rows, run, rows;
  bool is_transposed, is_aligned, scales_by_block;

  constexpr int row_threads() const { return kTileLength / run; }
  constexpr int threads() const { return rows * row_threads(); }
  constexpr int block_of(int column) const { return block == 0 ? 0 : column / larger(block, 1); }
};

struct Matrices {
  int rows, length;
  int capacity, blocks;                // codes and scales in a row
  int row_tiles, length_tiles, tiles;  // the last counts those of all matrices
};

// The start of a block's part.
struct TileOrigin {
  u32 matrix;
  int row, column;
};

// Blocks that run together are neighbours in the packed array.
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
