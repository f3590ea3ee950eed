// A prepared weight tile in shared memory: 64 channels by 64 of K, its codes and then its scale bytes.
//
// Thread t of 128 owns channels 2 (t / 4) and 2 (t / 4) + 1, and 16 of K. jax_blockscale/array/bit_layouts.py orders
// the bits.
#pragma once

#include "common/util/vector.cuh"

namespace jbs {

constexpr int kTileN = 64;
constexpr int kTileK = 64;

// One thread's share of an MMA's weights: {even channel, odd channel} in the first half of K, then in the second.
using Fragment = Vector<u32, 4>;

inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Byte i of the result is byte (selector >> 4 i) & 7 of {low, high}, or with 8 added, that byte's sign repeated.
inline u32 permute_bytes(u32 low, u32 high, u32 selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// The bits of `ones` where `mask` is set and of `zeros` elsewhere. Written out, it takes two instructions.
inline u32 select_bits(u32 mask, u32 ones, u32 zeros) {
  u32 bits;  // tied to an input, it can cost a copy that serialises MMAs
  asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(bits) : "r"(mask), "r"(ones), "r"(zeros));
  return bits;
}

// `kScaleWords` of scale bytes for each pair of channels: {even, even, odd, odd} at two neighbouring blocks.
template <int kBits, int kScaleWords>
struct alignas(16) Tile {
  using Codes = Vector<u32, kBits>;
  using Scales = Vector<u32, larger(kScaleWords, 1)>;

  struct PackedFragment {
    Codes codes;
    Scales scales;

    // Four codes of six or eight bits, each at the top of a byte.
    u32 quartet(int index) const {
      if constexpr (kBits == 8) return codes[index];
      const int first = index / 4 * 3;
      if (index % 4 < 3) return codes[first + index % 4];
      return select_bits(0xc0c0c0c0, codes[first + 2] << 6,
                         select_bits(0x30303030, codes[first + 1] << 4, codes[first] << 2));
    }
  };

  u32 words[128 * kBits + kTileN / 2 * kScaleWords];

  // Where a thread's share lies, in bytes.
  struct FragmentOffset {
    u32 codes, scales;

    FragmentOffset(u32 thread)
        : codes(kBits == 8 ? thread / 32 * 1024 + thread % 32 * 16 : 4 * kBits * thread),
          scales(4 * (128 * kBits + thread / 4 * kScaleWords)) {}
  };

  // Whole warps must call it.
  PackedFragment load_fragment(FragmentOffset offset) const {
    const u8* bytes = reinterpret_cast<const u8*>(words);
    PackedFragment packed{};
    if constexpr (kBits == 8) {
      static_for<2>([&](int half) {
        u32* to = &packed.codes[4 * half];
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(shared_address(bytes + offset.codes + half * 512))
                     : "memory");
      });
    } else {
      packed.codes = load_vector<Codes>(bytes + offset.codes);
    }
    if constexpr (kScaleWords > 0) packed.scales = load_vector<Scales>(bytes + offset.scales);
    return packed;
  }
};

}  // namespace jbs
