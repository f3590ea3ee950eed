// Four warps that hold 64 rows of a product, 16 each. One wgmma leaves its sums where their mma.syncs do, so what
// follows a product is the same on every GPU.
#pragma once

#include "common/format/weight_tile.cuh"

namespace jbs {

constexpr int kWarpgroupThreads = 128;
constexpr int kFragmentM = 8;

// One lane's value, for the whole warp. The compiler can then keep it in uniform registers.
template <class T>
inline T uniform(const T& value, int lane = 0) {
  auto words = __builtin_bit_cast(Vector<u32, sizeof(T) / 4>, value);
  static_for<sizeof(T) / 4>([&](int i) { words[i] = __shfl_sync(~0u, words[i], lane); });
  return __builtin_bit_cast(T, words);
}

inline int warpgroup_index() { return uniform(threadIdx.x / kWarpgroupThreads); }
inline int warp_index() { return uniform(threadIdx.x / 32); }
inline int warpgroup_thread() { return threadIdx.x % kWarpgroupThreads; }

// `NamedBarrier` shares out a CTA's 16 hardware barriers. Each value is the first id of a range, to which its user adds
// an index. Id 0 is `__syncthreads()`.
enum NamedBarrier {
  kTeamPipelineBarriers = 1,  // 1 to 4, in sm80's matmul: each team's, for its pipeline
  kSplitKBarriers = 1,        // 1 to 4, in sm90's matmul: for the warpgroups that hold partials of the same results
  kPingPongBarriers = 1,      // from 1, in sm90's attention: each consumer's, for its turn at the tensor cores
  kWriterBarriers = 5,        // 5 to 12, in any matmul: for the teams of an epilogue's writers
  kTransposeBarriers = 13,    // 13 to 15, in sm90's matmul: each consumer's, for transposing its accumulators
};

inline void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// This thread's first channel of a tile, and its first token of a quad.
inline int even_n() { return warpgroup_thread() / 4 * 2; }
inline int fragment_column() { return threadIdx.x % 4 * 2; }
// Where tokens are the MMA's rows, it has this one and the one eight on.
inline int fragment_row() { return warpgroup_thread() / 32 * 16 + threadIdx.x % 32 / 4; }

// One thread's sums of a 64-channel tile. They come in quads: its two channels at two neighbouring
// tokens, one quad for every eight tokens.
template <int kColumns, class T = float>
struct Accumulator {
  static constexpr int kFragments = kColumns / kFragmentM;

  T values[4 * kFragments];

  // {even channel, odd channel} at the first token, then at the second.
  float4 fragment(int index) const {
    return {values[4 * index], values[4 * index + 2], values[4 * index + 1], values[4 * index + 3]};
  }
};

constexpr int kSliceBytes = 32;  // of a row, along K, in one MMA
constexpr int kSwizzleBytes = 128;

// A row for each token, whose 16-byte pieces are swizzled as Hopper's copy engine does. Eight rows then have each piece
// in different banks.
template <int kRows>
struct alignas(1024) ActivationTile {
  u8 rows[kRows][kSwizzleBytes];

  u8* vector_at(int row, int index) { return &rows[row][(index ^ row % 8) * 16]; }
};

}  // namespace jbs
