// A *dgrad* multiplies a cotangent by the transpose of a prepared weight. M, N and K are then the dgrad's own, so the
// weight's rows run along K, and its tiles are adjacent along N. `DgradRows` finds those tiles and their multipliers.
#pragma once

#include "common/format/decode_transposed.cuh"
#include "common/matmul/config.cuh"

namespace jbs::matmul {

struct DgradRows {
  struct Shape {
    int row_tiles;  // tiles along N, with the padding of the last scale block
    int groups;     // sets of multipliers along N: one, or one for each 128 that share a float32 scale
  };

  const Multipliers* multipliers;  // [matrices, groups, tiles of K]
  const bool* is_irregular;        // [matrices]; common/format/decode_transposed.cuh defines the term
  Shape shape;

  // Returns a tile's index among all the matrices', which fits in 32 bits on any card.
  u32 tile_index(const Problem& problem, u32 matrix, int n_tile, int k_tile) const {
    return (matrix * problem.k_tiles + k_tile) * shape.row_tiles + n_tile;
  }

  // Returns a tile's multipliers. Tiles past the end of N get the last tile's.
  const Multipliers* multipliers_of(const Problem& problem, u32 matrix, int n_tile, int k_tile) const {
    return multipliers + ((matrix * shape.groups + min(n_tile / 2, shape.groups - 1)) * problem.k_tiles + k_tile);
  }
};

}  // namespace jbs::matmul
