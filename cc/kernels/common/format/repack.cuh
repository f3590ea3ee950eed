// This file repacks a weight between packed rows and prepared tiles, one *row pair* at a time: two adjacent rows by a
// tile's 64 of K. jax_blockscale/array/bit_layouts.py lists how the bits of a row pair move. The CPU kernels share this
// file.
#pragma once

#include "common/util/vector.cuh"

namespace jbs {

constexpr int kTileRowPairs = 32;
constexpr int kMaxRowPairWords = 32;

struct RowPairShape {
  int words;        // words of codes
  int scale_bytes;  // scale bytes in each of the two rows
  int interleaved;  // row pairs whose 16-byte vectors alternate in a tile
};

inline u32 rotate_left(u32 word, int bits) { return word << bits | word >> (-bits & 31); }

// Repacks one row pair from `data` and `scales`, which are padded to whole tiles, to `tiles`, or back unless
// `kToTiles`. `move(source, result)` gets the words of one side, and sets the bits of the other side's, which start as
// zeros. The source arrays are only read, and the result arrays only written.
template <bool kToTiles>
__forceinline__ void repack_row_pair(RowPairShape shape, u32 k_tiles, u64 row_pair, u8* data, u8* scales, u8* tiles,
                                     auto move) {
  using Words4 = Vector<u32, 4>;
  const u64 tile_index = row_pair / kTileRowPairs;
  const int pair = row_pair % kTileRowPairs, row_words = shape.words / 2, vectors = shape.words / 4;
  u8* tile = tiles + tile_index * kTileRowPairs * (4 * shape.words + 2 * shape.scale_bytes);
  // This returns where a row starts in the packed arrays, in units of one row of a tile.
  const auto row_start = [&](int row) {
    return ((tile_index / k_tiles * kTileRowPairs + pair) * 2 + row) * k_tiles + tile_index % k_tiles;
  };
  const auto vector_at = [&](bool in_tile, int vector) {
    const int slot = pair / shape.interleaved * vectors + vector;
    return in_tile ? tile + 16 * (slot * shape.interleaved + pair % shape.interleaved)
                   : data + 4 * (row_start(4 * vector / row_words) * row_words + 4 * vector % row_words);
  };

  Words4 source[kMaxRowPairWords / 4], result[kMaxRowPairWords / 4] = {};
  static_for<kMaxRowPairWords / 4>([&](int vector) {
    if (vector < vectors) source[vector] = load_vector<Words4>(vector_at(!kToTiles, vector));
  });
  move(source, result);
  static_for<kMaxRowPairWords / 4>([&](int vector) {
    if (vector < vectors) store_vector(vector_at(kToTiles, vector), result[vector]);
  });

  for (int i = 0; i < shape.scale_bytes; ++i) {
    u8* in_tile = tile + 4 * kTileRowPairs * shape.words + 2 * (pair * shape.scale_bytes + i);
    u8* in_row = scales + row_start(i % 2) * shape.scale_bytes + i / 2 * 2;
    store_vector(kToTiles ? in_tile : in_row, load_vector<Pair<u8>>(kToTiles ? in_row : in_tile));
  }
}

}  // namespace jbs
