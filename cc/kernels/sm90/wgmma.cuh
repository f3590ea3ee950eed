// This file holds what Hopper's warpgroup MMA (`wgmma`) needs around it: descriptors, fences and waits.
//
// The instruction itself lists every register, so jax_blockscale/backends/cuda/sm90/wgmma.py writes a wrapper for each
// shape. `mma<kAdds>(acc, a, b)` asynchronously sets `acc` to A times B, or with `kAdds` adds that to it. B is a
// descriptor, and A is a descriptor or a `Fragment`.
//
// MMAs are issued between `begin_mma_group` and `commit_mma_group`. Until `wait_for_mma_groups` has retired their
// group, they go on using their registers and their shared memory.
#pragma once

#include "common/ptx/mbarrier_cluster.cuh"
#include "sm90/matmul/config.cuh"

namespace jbs::sm90 {

// A `Descriptor` builds the matrix descriptors by which an MMA finds an operand in shared memory.
struct Descriptor {
  u32 start;  // the operand's address, in units of 16 bytes

  explicit Descriptor(const void* tile) : start((shared_address(tile) & 0x3ffff) >> 4) {}

  // Returns the descriptor of a K-major operand under the 128-byte swizzle, such as an `ActivationTile`.
  u64 swizzled(int byte_offset) const {
    constexpr u64 kSwizzle128 = 1ull << 62, kEightRowsApart = u64(1024 >> 4) << 32;
    return kSwizzle128 | kEightRowsApart | (start + (byte_offset >> 4));
  }

  // Returns the descriptor of a swizzled 16-bit operand whose rows are K, from `row` on. Its columns continue in the
  // next swizzle atom, `atom_bytes` further on.
  u64 across_atoms(int row, int atom_bytes) const { return swizzled(row * kSwizzleBytes) | atom_bytes >> 4 << 16; }

  // Returns the descriptor of one slice of an 8-bit tile with no swizzle. The tile's core matrices, of 8 rows by 16
  // bytes, run along its `kK` of K first.
  template <int kK = kTileK>
  u64 unswizzled(int slice, int byte_offset = 0) const {
    constexpr u64 kEightRowsApart = u64(8 * kK >> 4) << 32;
    constexpr u32 kSixteenOfKApart = 128 >> 4 << 16;
    return kEightRowsApart | (start + (kSixteenOfKApart + ((slice * 256 + byte_offset) >> 4)));
  }
};

// Returns a descriptor that lies `bytes` further on. That takes one instruction, where building it anew takes three.
inline u64 advanced(u64 descriptor, int bytes) { return descriptor + (bytes >> 4); }

// These overloads *pin* registers that MMAs use. The compiler does not know that an MMA uses its registers late, and a
// pin keeps it from moving other uses of them across a fence or a wait, which would make ptxas serialize the MMAs.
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

// Returns true, though in a ragged kernel the compiler cannot tell. If fragments are in flight across the end of a
// loop, ptxas reserves their registers from the very start of the kernel, so each of a ragged kernel's many loops would
// take its own. It does not if they are set before the loop, and then decoded only under this condition.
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
