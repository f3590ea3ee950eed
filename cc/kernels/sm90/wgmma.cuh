// The warpgroup MMA, with weights as its register operand and tokens as its N.
#pragma once

#include "sm90/config.cuh"
#include "sm90/ptx.cuh"

namespace jbs::sm90 {

// This thread's first channel of a tile, and its first token of a quad.
inline int even_channel() { return warpgroup_thread() / 4 * 2; }
inline int first_token() { return threadIdx.x % 4 * 2; }

// One thread's sums of a 64-channel tile. They come in quads: its two channels at two neighbouring
// tokens, one quad for every eight tokens.
template <int kTokens>
struct Accumulator {
  static constexpr int kQuads = kTokens / kQuadTokens;

  float values[4 * kQuads];

  // {even channel, odd channel} at the first token, then at the second.
  float4 quad(int index) const {
    return {values[4 * index], values[4 * index + 2], values[4 * index + 1], values[4 * index + 3]};
  }
};

// A tile of activations as the copy engine lays it out: a 128-byte row per token, swizzled.
template <int kTokens>
struct alignas(1024) ActivationTile {
  bfloat16 rows[kTokens][kTileDepth];
};

// Names activations in shared memory to the MMA.
struct Descriptor {
  u32 start;  // in units of 16 bytes

  explicit Descriptor(const void* tile) : start((shared_address(tile) & 0x3ffff) >> 4) {}

  u64 at(int byte_offset) const {
    constexpr u64 kSwizzle128 = 1ull << 62, kEightRowsApart = u64(1024 >> 4) << 32;
    return kSwizzle128 | kEightRowsApart | (start + (byte_offset >> 4));
  }
};

// Adds weights times activations to `sums`, asynchronously. The instruction lists every register, so
// the source generator writes the specialisation.
template <int kTokens>
void mma(Accumulator<kTokens>& sums, const Fragment& weights, u64 activations);

// The compiler does not know that MMAs use their registers late. Pinning keeps it from moving other uses
// of those registers across a fence or a wait, which would make ptxas serialise the MMAs.
inline void pin(Fragment& fragment) {
#pragma unroll
  for (u32& pair : fragment.pairs) asm volatile("" : "+r"(pair)::"memory");
}
template <int kTokens>
inline void pin(Accumulator<kTokens>& sums) {
#pragma unroll
  for (float& value : sums.values) asm volatile("" : "+f"(value)::"memory");
}

inline void begin_mma_group() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void commit_mma_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
inline void wait_for_mma_groups() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

}  // namespace jbs::sm90
