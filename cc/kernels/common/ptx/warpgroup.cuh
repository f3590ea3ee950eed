// This file defines how a warpgroup holds an MMA's accumulators, how its B operand lies in shared memory, and the named
// barriers at which warpgroups meet.
//
// A warpgroup is four warps, each of which holds 16 of an MMA's 64 rows. One `wgmma` leaves its accumulators where the
// four warps' `mma.sync` instructions do, so the code after a mainloop is the same on every NVIDIA GPU.
//
// An *n8 fragment* is the four accumulators that a thread holds of eight adjacent MMA columns: two rows by two columns.
// Where a matmul swaps A and B, as nearly all do, an MMA's rows run along N and its columns along M.
#pragma once

#include "common/format/weight_tile.cuh"

namespace jbs {

constexpr int kWarpgroupThreads = 128;
constexpr int kFragmentM = 8;  // the MMA columns in an n8 fragment

// Returns one lane's `value` in the whole warp. The compiler can then keep it in uniform registers.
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
  kDsBarriers = 1,            // 1 to 4, in sm90's attention backward: each consumer's, for each buffer of dS
  kCleanKeysBarrier = 5,      // in the same kernel: both consumers', for the keys or queries that they have cleaned
  kLatentBarriers = 1,        // 1 to 3, in sm90's latent decoding: all the consumers', and each one's
  kLatentTurnBarriers = 4,    // 4 and 5, in the same kernel: each consumer's, for its turn to decode
  kWriterBarriers = 5,        // 5 to 12, in any matmul: for the teams of an epilogue's writers
  kTransposeBarriers = 13,    // 13 to 15, in sm90's matmul: each consumer's, for transposing its accumulators
  kPrologueBarrier = 13,      // in a matmul with a prologue, which never transposes: all the consumers'
  kRowSumsBarrier = 14,       // in one that reads a norm's sums, likewise: the consumers' and the producer's warp's
};

// Waits until `threads` threads have arrived at the named barrier with the id `barrier`.
inline void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Waits as `sync_threads` does, and returns whether `condition` holds in any of those threads.
inline bool any_of_threads(int barrier, int threads, bool condition) {
  u32 any;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p;}"
               : "=r"(any)
               : "r"(barrier), "r"(threads), "r"(int(condition))
               : "memory");
  return __any_sync(~0u, any);  // this tells ptxas that the warp agrees, so that it goes on using uniform registers
}

// Returns the first of this thread's two adjacent n within a weight tile. Repacking permutes a tile's rows so that the
// MMA's rows r and r + 8 are adjacent in N.
inline int even_n() { return warpgroup_thread() / 4 * 2; }
// Returns the first of this thread's two adjacent columns within an n8 fragment.
inline int fragment_column() { return threadIdx.x % 4 * 2; }
// Returns the first of this thread's two MMA rows. The second is eight rows on.
inline int fragment_row() { return warpgroup_thread() / 32 * 16 + threadIdx.x % 32 / 4; }

// An `Accumulator` is one thread's accumulators of an MMA with 64 rows and `kColumns` columns.
template <int kColumns, class T = float>
struct Accumulator {
  static constexpr int kFragments = kColumns / kFragmentM;

  T values[4 * kFragments];

  // Returns an n8 fragment in the epilogue's order: {even n, odd n} at the first m, and then at the second.
  float4 fragment(int index) const {
    return {values[4 * index], values[4 * index + 2], values[4 * index + 1], values[4 * index + 3]};
  }
};

constexpr int kSliceBytes = 32;     // a slice is the bytes of a row, along K, that one MMA takes
constexpr int kSwizzleBytes = 128;  // the length of a row in a swizzle atom

// An `ActivationTile` is `kRows` rows of 128 bytes, whose 16-byte vectors are permuted by TMA's 128-byte swizzle. The
// same vector of eight adjacent rows then lies in different banks.
template <int kRows>
struct alignas(1024) ActivationTile {
  u8 rows[kRows][kSwizzleBytes];

  u8* vector_at(int row, int index) { return &rows[row][(index ^ row % 8) * 16]; }
};

}  // namespace jbs
