// A `Tile` is the unit of a prepared weight: 64 rows (along N) by 64 of K, as its codes and then its scale bytes. It
// has the same bytes in global and in shared memory.
//
// Thread t of a warpgroup takes rows 2 (t / 4) and 2 (t / 4) + 1, and 16 of K. Those codes and their scales are its
// `PackedFragment`, which a decoder turns into the `Fragment` of each MMA. jax_blockscale/array/bit_layouts.py defines
// the order of the bits.
#pragma once

#include "common/util/vector.cuh"

namespace jbs {

constexpr int kTileN = 64;
constexpr int kTileK = 64;

// A `Fragment` is one thread's registers of an MMA's A operand. For a weight they are {even row, odd row} in the first
// half of the MMA's K, and then in the second half.
using Fragment = Vector<u32, 4>;

inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Returns a word whose byte i is byte `(selector >> 4 i) & 7` of {low, high}. If that nibble also has 8 set, the byte
// is the selected byte's sign, repeated.
inline u32 permute_bytes(u32 low, u32 high, u32 selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// Returns the bits of `ones` where `mask` is set, and those of `zeros` elsewhere. Written in C++, it takes two
// instructions.
inline u32 select_bits(u32 mask, u32 ones, u32 zeros) {
  u32 bits;  // a separate output: tied to an input, it can cost a copy that serializes MMAs
  asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(bits) : "r"(mask), "r"(ones), "r"(zeros));
  return bits;
}

// Each row pair has `kScaleWords` words of scale bytes. A word is {even row, even row, odd row, odd row} at two
// adjacent blocks.
template <int kBits, int kScaleWords>
struct alignas(16) Tile {
  using Codes = Vector<u32, kBits>;
  using Scales = Vector<u32, larger(kScaleWords, 1)>;

  struct PackedFragment {
    Codes codes;
    Scales scales;

    // Returns four 6-bit or 8-bit codes, each at the top of a byte.
    u32 quartet(int index) const {
      if constexpr (kBits == 8) return codes[index];
      const int first = index / 4 * 3;
      if (index % 4 < 3) return codes[first + index % 4];
      return select_bits(0xc0c0c0c0, codes[first + 2] << 6,
                         select_bits(0x30303030, codes[first + 1] << 4, codes[first] << 2));
    }
  };

  u32 words[128 * kBits + kTileN / 2 * kScaleWords];

  // A `FragmentOffset` is where a thread's codes and scales lie in a tile, in bytes.
  struct FragmentOffset {
    u32 codes, scales;

    FragmentOffset(u32 thread)
        : codes(kBits == 8 ? thread / 32 * 1024 + thread % 32 * 16 : 4 * kBits * thread),
          scales(4 * (128 * kBits + thread / 4 * kScaleWords)) {}
  };

  // Loads a thread's fragment from a tile in shared memory. The whole warp must call it.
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
