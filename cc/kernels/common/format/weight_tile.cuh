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

// Returns what a decoder gives as its *terms*, which add up to the weight. Most decoders need only one.
inline Vector<Fragment, 1> as_terms(const Fragment& fragment) { return {fragment}; }
template <int kTerms>
inline Vector<Fragment, kTerms> as_terms(const Vector<Fragment, kTerms>& terms) {
  return terms;
}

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

// Each row pair has `kScaleWords` words of scales, and `kZeroBytes` bytes of zero points. The lower half of a word is
// the even row's: the scale bytes of two adjacent blocks, or one 16-bit scale.
template <int kBits, int kScaleWords_, int kZeroBytes_ = 0>
struct alignas(16) Tile {
  static constexpr int kScaleWords = kScaleWords_, kZeroBytes = kZeroBytes_;
  using Codes = Vector<u32, kBits>;
  using Scales = Vector<u32, larger(kScaleWords, 1)>;

  struct PackedFragment {
    Codes codes;
    Scales scales;
    u32 zero_points;

    // Returns four 6-bit or 8-bit codes, each at the top of a byte.
    u32 quartet(int index) const {
      if constexpr (kBits == 8) return codes[index];
      const int first = index / 4 * 3;
      if (index % 4 < 3) return codes[first + index % 4];
      return select_bits(0xc0c0c0c0, codes[first + 2] << 6,
                         select_bits(0x30303030, codes[first + 1] << 4, codes[first] << 2));
    }
  };

  u32 words[128 * kBits + kTileN / 2 * kScaleWords + kTileN / 8 * kZeroBytes];

  const u8* zero_points() const { return reinterpret_cast<const u8*>(words + 128 * kBits + kTileN / 2 * kScaleWords); }

  // A `FragmentOffset` is where a thread's codes and scales lie in a tile, and its zero points among
  // theirs, in bytes.
  struct FragmentOffset {
    u32 codes, scales, zero_points;

    FragmentOffset(u32 thread)
        : codes(kBits == 8 ? thread / 32 * 1024 + thread % 32 * 16 : 4 * kBits * thread),
          scales(4 * (128 * kBits + thread / 4 * kScaleWords)),
          zero_points(thread / 4 * kZeroBytes) {}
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
    if constexpr (kZeroBytes > 0) {
      packed.zero_points =
          *reinterpret_cast<const Conditional<kZeroBytes == 1, u8, u16>*>(zero_points() + offset.zero_points);
    }
    return packed;
  }
};

}  // namespace jbs
