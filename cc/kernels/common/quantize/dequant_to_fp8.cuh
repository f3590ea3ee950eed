// This kernel decodes an MX weight of the FP8 layout into E4M3 tiles, which tensor cores then read as they are. For a
// large M, that spares each of the matmul's CTAs from decoding the same tiles again.
//
// Rows are folded (common/format/fold_scales.cuh), except deep ones. A deep row's blocks keep their own scales, which
// go to `block_scales`, and its row scale becomes -1.
#pragma once

#include "common/format/decode_fp8.cuh"

namespace jbs {

constexpr int kDequantThreads = 128;

struct DequantShape {
  int rows;                  // rows of tiles in a matrix
  int k_tiles, fp8_k_tiles;  // tiles along K, given and written; the result is padded with zeros
  int row_blocks;            // CTAs that share out one row of tiles
};

// Decodes `kTiles` tiles that are adjacent along K in each CTA. With `kTinyIsDeep`, tiny rows count as deep.
template <Encoding E, int kTiles, bool kTinyIsDeep>
__forceinline__ void dequant_to_fp8(const u8* packed, const float* row_scales, u8* fp8, float* fp8_row_scales,
                                    u8* block_scales, const DequantShape& shape) {
  using Decoder = FoldingDecoder<E>;
  using Packed = typename Decoder::Tile;
  __shared__ Packed tiles[kTiles];

  // Copy the tiles to shared memory, and load the scales of this thread's two rows meanwhile.
  const u64 row = blockIdx.x / shape.row_blocks;
  const int first = blockIdx.x % shape.row_blocks * kTiles, count = min(kTiles, shape.k_tiles - first);
  const auto* from = reinterpret_cast<const uint4*>(packed + (row * shape.k_tiles + first) * sizeof(Packed));
  uint4 vectors[ceil_div(sizeof(tiles) / 16, kDequantThreads)];
  const auto for_each_vector = [&](auto visit) {
    static_for<sizeof(vectors) / 16>([&](int i) {
      if (const int at = i * kDequantThreads + threadIdx.x; at < count * int(sizeof(Packed) / 16)) {
        visit(vectors[i], at);
      }
    });
  };
  for_each_vector([&](uint4& vector, int at) { vector = from[at]; });
  const u64 even = row * kTileN + threadIdx.x / 4 * 2;
  const auto scales = load_vector<Pair<float>>(row_scales + even);
  for_each_vector([&](uint4& vector, int at) { reinterpret_cast<uint4*>(tiles)[at] = vector; });
  __syncthreads();

  // Find which of those rows keep their block scales, and write the row scales.
  bool stays_unfolded[2];
  static_for<2>([&](int pair_row) {
    stays_unfolded[pair_row] = is_deep(scales[pair_row]) || (kTinyIsDeep && is_tiny(scales[pair_row]));
    if (first == 0 && threadIdx.x % 4 == 0) {
      fp8_row_scales[even + pair_row] = stays_unfolded[pair_row] ? -1 : scales[pair_row];
    }
  });
  const bool unfolds = __any_sync(~0u, stays_unfolded[0] || stays_unfolded[1]);

  // Decode each tile, and store it in the layout of an 8-bit tile.
  const Decoder decoder(scales);
  auto* to = reinterpret_cast<Tile<8, 0>*>(fp8) + row * shape.fp8_k_tiles + first;
#pragma unroll 1
  for (int k = 0; k < min(kTiles, shape.fp8_k_tiles - first); ++k) {
    typename Decoder::Fragments fragments{};
    if (k < count) fragments = decoder.decode(tiles[k].load_fragment(threadIdx.x));
    if (unfolds) {
      static_for<Decoder::kSlices>([&](int block) {
        typename Decoder::Unfolded own{};
        if (k < count) own = decoder.unfold(tiles[k].load_fragment(threadIdx.x), block);
        static_for<2>([&](int pair_row) {
          if (!stays_unfolded[pair_row]) return;
          static_for<2>([&](int half) { fragments[block][2 * half + pair_row] = own.fragment[2 * half + pair_row]; });
          const u64 block_index =
              (u64(u32(row) / shape.rows) * shape.fp8_k_tiles + first + k) * Decoder::kSlices + block;
          u8* of_tile = block_scales + (block_index * shape.rows + u32(row) % shape.rows) * kTileN;
          if (threadIdx.x % 4 == 0) of_tile[threadIdx.x / 4 * 2 + pair_row] = own.bytes[pair_row];
        });
      });
    }
    static_for<8>([&](int quartet) {
      const int pair_row = quartet / 4, slice = quartet / 2 % 2, half = quartet % 2;
      to[k].words[threadIdx.x / 32 * 256 + quartet * 32 + threadIdx.x % 32] = fragments[slice][2 * half + pair_row];
    });
  }
}

}  // namespace jbs
