// A *plain* weight has 16 bits, and is neither quantized nor prepared. A `PlainDecoder` reads 64 of its N by 64 of its
// K from shared memory into the registers of an MMA's A operand.
//
// Hopper's MMAs could read the tile in place, but a thread's two rows would then be eight apart in N. The epilogue
// needs them adjacent, and exchanging accumulators would idle the tensor cores, whereas these loads hide behind them.
#pragma once

#include "sm80/instructions.cuh"

namespace jbs::matmul {

// The tile's rows in shared memory run along K if `kIsKMajor`, and otherwise along N.
template <bool kIsKMajor_>
struct PlainDecoder {
  using Tile = ActivationTile<kTileN>;
  static constexpr bool kIsKMajor = kIsKMajor_, kOffersCodes = false;
  static constexpr int kSlices = 4, kTerms = 1;
  static constexpr float kAccScale = 1.f;

  // `Words` holds what one thread has loaded of each slice of a tile.
  struct Words {
    Vector<u32, 4> slices[kSlices];
  };

  // Loads this thread's part of a tile, with no bank conflicts. The whole warp must call it.
  __forceinline__ static Words load_fragment(const Tile& swizzled) {
    Tile& tile = const_cast<Tile&>(swizzled);
    const int lane = threadIdx.x % 32, first_n = warpgroup_thread() / 32 * 16;
    Words words;
    static_for<kSlices>([&](int slice) {
      if constexpr (kIsKMajor) {
        // Rows eight apart share banks, so the second half of each matrix takes the other row of each pair.
        const int n = first_n + lane % 8 * 2 + (lane / 8 ^ lane / 4) % 2;
        words.slices[slice] = sm80::load_matrices(tile.vector_at(n, 2 * slice + lane / 16));
      } else {
        // A word holds both of the thread's n at one k.
        static_for<4>([&](int i) {
          const u8* word = tile.vector_at(fragment_column() + i % 2, even_n() / 8) + even_n() % 8 * sizeof(bfloat16);
          words.slices[slice][i] = *reinterpret_cast<const u32*>(word + (16 * slice + i / 2 * 8) * kSwizzleBytes);
        });
      }
    });
    return words;
  }

  __forceinline__ static Fragment decode(const Words& words, int slice) {
    const Vector<u32, 4>& own = words.slices[slice];
    Fragment fragment;
    static_for<4>([&](int i) {
      if constexpr (kIsKMajor) {
        fragment[i] = threadIdx.x % 32 < 16 ? own[i] : own[i ^ 1];
      } else {
        fragment[i] = __byte_perm(own[i / 2 * 2], own[i / 2 * 2 + 1], i % 2 ? 0x7632 : 0x5410);
      }
    });
    return fragment;
  }
};

}  // namespace jbs::matmul
