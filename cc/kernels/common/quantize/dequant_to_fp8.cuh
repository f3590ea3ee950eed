// Decodes MX tiles of the FP8 layout into E4M3 tiles, which the tensor cores then read as they are.
// A deep row's blocks keep their own scales, and the row's becomes -1.
#pragma once

#include "common/format/decode_fp8.cuh"

namespace jbs {

constexpr int kExpandThreads = 128;

struct Expansion {
  int rows;                       // of tiles, in a matrix
  int k_tiles, expanded_k_tiles;  // in a row of tiles; the result is padded with zeros
  int row_blocks;                 // that share out one row
};

// A block takes `kTiles` neighbours in a row. If `kTinyIsDeep`, tiny rows count as deep.
template <Encoding E, int kTiles, bool kTinyIsDeep>
__forceinline__ void expand(const u8* packed, const float* row_scales, u8* expanded, float* expanded_row_scales,
                            u8* block_scales, const Expansion& e) {
  using Decoder = FoldingDecoder<E>;
  using Packed = typename Decoder::Tile;
  __shared__ Packed tiles[kTiles];

  const u64 row = blockIdx.x / e.row_blocks;
  const int first = blockIdx.x % e.row_blocks * kTiles, count = min(kTiles, e.k_tiles - first);
  const auto* from = reinterpret_cast<const uint4*>(packed + (row * e.k_tiles + first) * sizeof(Packed));
  uint4 pieces[ceil_div(sizeof(tiles) / 16, kExpandThreads)];
  const auto for_each_piece = [&](auto visit) {
    static_for<sizeof(pieces) / 16>([&](int i) {
      if (const int at = i * kExpandThreads + threadIdx.x; at < count * int(sizeof(Packed) / 16)) visit(pieces[i], at);
    });
  };
  for_each_piece([&](uint4& piece, int at) { piece = from[at]; });
  const u64 even = row * kTileChannels + threadIdx.x / 4 * 2;
  const auto scales = load_vector<Pair<float>>(row_scales + even);
  for_each_piece([&](uint4& piece, int at) { reinterpret_cast<uint4*>(tiles)[at] = piece; });
  __syncthreads();

  bool stays_unfolded[2];
  static_for<2>([&](int channel) {
    stays_unfolded[channel] = is_deep(scales[channel]) || (kTinyIsDeep && is_tiny(scales[channel]));
    if (first == 0 && threadIdx.x % 4 == 0)
      expanded_row_scales[even + channel] = stays_unfolded[channel] ? -1 : scales[channel];
  });
  const bool unfolds = __any_sync(~0u, stays_unfolded[0] || stays_unfolded[1]);

  const Decoder decoder(scales);
  auto* to = reinterpret_cast<Tile<8, 0>*>(expanded) + row * e.expanded_k_tiles + first;
#pragma unroll 1
  for (int k = 0; k < min(kTiles, e.expanded_k_tiles - first); ++k) {
    typename Decoder::Fragments fragments{};
    if (k < count) fragments = decoder.decode(tiles[k].share(threadIdx.x));
    if (unfolds) {
      static_for<Decoder::kSlices>([&](int block) {
        typename Decoder::Unfolded own{};
        if (k < count) own = decoder.unfold(tiles[k].share(threadIdx.x), block);
        static_for<2>([&](int channel) {
          if (!stays_unfolded[channel]) return;
          static_for<2>([&](int half) { fragments[block][2 * half + channel] = own.fragment[2 * half + channel]; });
          const u64 line = (u64(u32(row) / e.rows) * e.expanded_k_tiles + first + k) * Decoder::kSlices + block;
          u8* of_tile = block_scales + (line * e.rows + u32(row) % e.rows) * kTileChannels;
          if (threadIdx.x % 4 == 0) of_tile[threadIdx.x / 4 * 2 + channel] = own.bytes[channel];
        });
      });
    }
    static_for<8>([&](int quartet) {
      const int channel = quartet / 4, slice = quartet / 2 % 2, half = quartet % 2;
      to[k].words[threadIdx.x / 32 * 256 + quartet * 32 + threadIdx.x % 32] = fragments[slice][2 * half + channel];
    });
  }
}

}  // namespace jbs
