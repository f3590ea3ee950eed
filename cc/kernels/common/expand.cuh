// Decodes MX tiles of the FP8 layout into E4M3 tiles, which the tensor cores then read as they are.
#pragma once

#include "common/fp8_decoders.cuh"

namespace jbs {

constexpr int kExpandThreads = 128;

struct Expansion {
  int k_tiles, expanded_k_tiles;  // in a row of tiles; the result is padded with zeros
  int row_blocks;                 // that share out one row
};

// A block takes `kTiles` neighbours in a row.
template <Encoding E, int kTiles>
__forceinline__ void expand(const u8* packed, const float* row_scales, u8* expanded, const Expansion& e) {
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
  const auto scales = load_vector<Pair<float>>(row_scales + row * kTileChannels + threadIdx.x / 4 * 2);
  for_each_piece([&](uint4& piece, int at) { reinterpret_cast<uint4*>(tiles)[at] = piece; });
  __syncthreads();

  const Decoder decoder(scales);
  auto* to = reinterpret_cast<Tile<8, 0>*>(expanded) + row * e.expanded_k_tiles + first;
#pragma unroll 1
  for (int k = 0; k < min(kTiles, e.expanded_k_tiles - first); ++k) {
    typename Decoder::Fragments fragments{};
    if (k < count) fragments = decoder.template decode<true>(tiles[k].share(threadIdx.x));
    static_for<8>([&](int quartet) {
      const int channel = quartet / 4, slice = quartet / 2 % 2, half = quartet % 2;
      to[k].words[threadIdx.x / 32 * 256 + quartet * 32 + threadIdx.x % 32] = fragments[slice][2 * half + channel];
    });
  }
}

}  // namespace jbs
