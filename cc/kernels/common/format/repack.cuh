// Moves a weight between rows and tiles, one strip at a time. jax_blockscale/array/bit_layouts.py says what a strip is,
// and lists how its bits move. CPU kernels share this file.
#pragma once

#include "common/util/vector.cuh"

namespace jbs {

constexpr int kTileStrips = 32;
constexpr int kMaxStripWords = 32;

struct StripShape {
  int words;        // of codes
  int scale_bytes;  // in each of its two rows
  int interleaved;
};

inline u32 rotate_left(u32 word, int bits) { return word << bits | word >> (-bits & 31); }

// Between the rows' codes and scale bytes, padded to whole tiles, and the tiles. `move(source, result)` gets the
// words of one side and zeros for the other's. Only the source is read and only the result written.
template <bool kToTiles>
__forceinline__ void shuffle_strip(StripShape shape, u32 k_tiles, u64 strip, u8* data, u8* scales, u8* tiles,
                                   auto move) {
  using Piece = Vector<u32, 4>;
  const u64 tile_index = strip / kTileStrips;
  const int pair = strip % kTileStrips, row_words = shape.words / 2, pieces = shape.words / 4;
  u8* tile = tiles + tile_index * kTileStrips * (4 * shape.words + 2 * shape.scale_bytes);
  // In units of one row of a tile.
  const auto row_start = [&](int channel) {
    return ((tile_index / k_tiles * kTileStrips + pair) * 2 + channel) * k_tiles + tile_index % k_tiles;
  };
  const auto piece_at = [&](bool in_tile, int piece) {
    const int turn = pair / shape.interleaved * pieces + piece;
    return in_tile ? tile + 16 * (turn * shape.interleaved + pair % shape.interleaved)
                   : data + 4 * (row_start(4 * piece / row_words) * row_words + 4 * piece % row_words);
  };

  Piece source[kMaxStripWords / 4], result[kMaxStripWords / 4] = {};
  static_for<kMaxStripWords / 4>([&](int piece) {
    if (piece < pieces) source[piece] = load_vector<Piece>(piece_at(!kToTiles, piece));
  });
  move(source, result);
  static_for<kMaxStripWords / 4>([&](int piece) {
    if (piece < pieces) store_vector(piece_at(kToTiles, piece), result[piece]);
  });

  for (int i = 0; i < shape.scale_bytes; ++i) {
    u8* in_tile = tile + 4 * kTileStrips * shape.words + 2 * (pair * shape.scale_bytes + i);
    u8* in_row = scales + row_start(i % 2) * shape.scale_bytes + i / 2 * 2;
    store_vector(kToTiles ? in_tile : in_row, load_vector<Pair<u8>>(kToTiles ? in_row : in_tile));
  }
}

}  // namespace jbs
