// The warpgroup MMA, with weights as its A operand and tokens as its N.
#pragma once

#include "common/ptx/mbarrier_cluster.cuh"
#include "sm90/matmul/config.cuh"

namespace jbs::sm90 {

// Names an operand in shared memory to the MMA.
struct Descriptor {
  u32 start;  // in units of 16 bytes

  explicit Descriptor(const void* tile) : start((shared_address(tile) & 0x3ffff) >> 4) {}

  // For activation tiles.
  u64 swizzled(int byte_offset) const {
    constexpr u64 kSwizzle128 = 1ull << 62, kEightRowsApart = u64(1024 >> 4) << 32;
    return kSwizzle128 | kEightRowsApart | (start + (byte_offset >> 4));
  }

  // For 16-bit panels whose rows are K, from `row` on.
  u64 across_atoms(int row, int atom_bytes) const { return swizzled(row * kSwizzleBytes) | atom_bytes >> 4 << 16; }

  // For a tile of bytes, whose 128-byte matrices of 8 rows by 16 of K run along K first.
  template <int kK = kTileK>
  u64 unswizzled(int slice, int byte_offset = 0) const {
    constexpr u64 kEightRowsApart = u64(8 * kK >> 4) << 32;
    constexpr u32 kSixteenOfKApart = 128 >> 4 << 16;
    return kEightRowsApart | (start + (kSixteenOfKApart + ((slice * 256 + byte_offset) >> 4)));
  }
};

// `mma<kAdds>(acc, weights, activations)` sets `acc` to weights times activations, or adds that, asynchronously.
// The weights are a Fragment or a descriptor. The instruction lists every register, so the source generator writes it.

// The compiler does not know that MMAs use their registers late. Pinning keeps it from moving other uses
// of those registers across a fence or a wait, which would make ptxas serialise the MMAs.
inline void pin(Fragment& fragment) {
#pragma unroll
  for (u32& word : fragment.values) asm volatile("" : "+r"(word)::"memory");
}
inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
inline void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
template <int kColumns, class T>
__forceinline__ void pin(Accumulator<kColumns, T>& acc) {
  static_for<kColumns / 2>([&](int i) { pin(acc.values[i]); });
}

// Always true, though the compiler cannot tell. ptxas holds the registers of fragments that are in flight over the end
// of a loop from the very start of the kernel, so a ragged kernel's many loops would each take their own. It does not
// if they are set before the loop and then decoded only under this condition.
template <Config C>
inline bool decodes_in(int step, const Problem& problem) {
  return !C.is_ragged() || C.partials() > 1 || step < problem.k_tiles;
}

inline void begin_mma_group() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void commit_mma_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
inline void wait_for_mma_groups() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

}  // namespace jbs::sm90
