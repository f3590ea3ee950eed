// Reads queries, keys and values. A row is one head of one token, and a run is up to 32 neighbouring channels of it.
//
// Loading and decoding are separate steps, so that many loads can be in flight. `pair` decodes one channel of each
// of two runs into a word of 16-bit floats, which is what an MMA's operands are made of.
#pragma once

#include "common/blocks.cuh"

namespace jbs::attention {

// Words of up to 16 bytes, with shorter ones widened. Unlike a read-only load, it stays ahead of a `__syncwarp`.
template <class Piece>
inline auto load_now(const void* from) {
  Conditional<sizeof(Piece) < 4, u32, Piece> word;
  if constexpr (sizeof(Piece) == 1) asm volatile("ld.global.u8 %0, [%1];" : "=r"(word) : "l"(from));
  if constexpr (sizeof(Piece) == 2) asm volatile("ld.global.u16 %0, [%1];" : "=r"(word) : "l"(from));
  if constexpr (sizeof(Piece) == 4) asm volatile("ld.global.u32 %0, [%1];" : "=r"(word) : "l"(from));
  if constexpr (sizeof(Piece) == 8) {
    asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(word.x), "=r"(word.y) : "l"(from));
  }
  if constexpr (sizeof(Piece) == 16) {
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
                 : "l"(from));
  }
  return word;
}

// `kBytes` of a row that is `kStride` long, at `offset` in it, which is a multiple of them.
template <int kBytes, int kStride>
inline auto load_bytes_of(const void* rows, u32 row, u32 offset) {
  using Piece = Word<Vector<u8, kBytes>>;
  const Piece* from;  // in one instruction, where the compiler would take five
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(from) : "r"(row), "n"(kStride), "l"(static_cast<const u8*>(rows) + offset));
  Vector<u32, ceil_div(kBytes, 4)> words{};
  if constexpr (sizeof(Piece) >= 4) {
    Words<decltype(words)> pieces;
    static_for<kBytes / sizeof(Piece)>([&](int i) { pieces[i] = load_now<Piece>(from + i); });
    words = __builtin_bit_cast(decltype(words), pieces);
  } else {
    static_for<kBytes / sizeof(Piece)>(
        [&](int i) { words[i * sizeof(Piece) / 4] |= load_now<Piece>(from + i) << i * sizeof(Piece) % 4 * 8; });
  }
  return words;
}

// Columns past a row's `kLength` read its first ones again. They meet zeros in the query, or are dropped.
template <int kLength, int kHeadSize>
inline u32 within_row(u32 column) {
  return kLength >= kHeadSize || column < kLength ? column : 0;
}

inline u32 halves_of(const u32& first, int first_half, const u32& second, int second_half) {
  if (&first == &second && first_half < second_half) return first;
  return __byte_perm(first, second, (first_half ? 0x32 : 0x10) | (second_half ? 0x7600 : 0x5400));
}

template <class T, int kLength, int kHeadSize>
struct PlainRows {
  static constexpr int kBits = 8 * sizeof(T), kApart = 1;
  static constexpr bool kHasRowScales = false;

  const T* data;

  template <int kCount>
  using Run = Vector<u32, kCount * sizeof(T) / 4>;

  template <int kCount>
  Run<kCount> load(u32 row, u32 column) const {
    const u32 offset = within_row<kLength, kHeadSize>(column) * sizeof(T);
    return load_bytes_of<kCount * sizeof(T), kLength * sizeof(T)>(data, row, offset);
  }
  float row_scale(u32) const { return 1; }

  template <int kCount>
  static Vector<float, kCount> floats(const Run<kCount>& run, float) {
    return widen(__builtin_bit_cast(Vector<T, kCount>, run));
  }

  static u32 pair(const auto& first, int i, const auto& second, int j, auto...) {
    return halves_of(first[i / 2], i % 2, second[j / 2], j % 2);
  }
};

struct Packing {
  Encoding element;
  int length, row_bytes;
  int block, row_blocks;
};

// A row's value is a code, times its block's scale, times the row's. They decode to bfloat16.
template <Packing P, class Scale, int kHeadSize>
struct PackedRows {
  static constexpr int kBits = P.element.bits;
  // `pair` needs channels at one place in groups of this many, and is cheapest for those this far apart.
  static constexpr int kApart = kBits == 4 ? 4 : kBits == 6 ? 2 : 1;
  static constexpr bool kHasBlockScales = !kSame<Scale, float32> || P.row_blocks > 1;
  static constexpr bool kHasRowScales = kSame<Scale, float8_e4m3fn> || !kHasBlockScales;

  const u8* data;
  const StoredScale<Scale>* scales;
  const float* tensor_scales;

  template <int kCount>
  struct Run {
    Vector<u32, ceil_div(kCount* kBits, 32)> codes;
    u32 scales;  // a float32, or a byte for each block

    u32 from_bit(int bit) const {
      const int word = bit / 32, last = sizeof(codes) / 4 - 1;
      return __funnelshift_r(codes[word], codes[smaller(word + 1, last)], bit % 32);
    }
  };

  template <int kCount>
  __forceinline__ Run<kCount> load(u32 row, u32 column) const {
    constexpr int kBytes = kCount * kBits / 8, kScaleBytes = sizeof(Scale);
    column = within_row<P.length, kHeadSize>(column);
    Run<kCount> run{load_bytes_of<kBytes, P.row_bytes>(data, row, column / kCount * kBytes)};
    if constexpr (kHasBlockScales) {
      run.scales = load_bytes_of<ceil_div(kCount, P.block) * kScaleBytes, P.row_blocks * kScaleBytes>(
          scales, row, column / P.block * kScaleBytes)[0];
    }
    return run;
  }

  float row_scale(u32 row) const {
    if constexpr (!kHasBlockScales) return from_bits(load_now<u32>(&scales[row]));
    return kHasRowScales ? from_bits(load_now<u32>(&tensor_scales[row])) : 1;
  }

  template <int kCount>
  static Vector<float, kCount> floats(const Run<kCount>& run, float row_scale) {
    Vector<float, kCount> values;
    static_for<kCount>(
        [&](int i) { values[i] = decode(P.element, run.from_bit(i * kBits)) * block_scale(run, i) * row_scale; });
    return values;
  }

  // Without row scales.
  __forceinline__ static u32 pair(const auto& first, int i, const auto& second, int j) {
    if constexpr (kSame<Scale, float32> && kHasBlockScales) return pair(first, i, second, j, 1.f);
    const u32 codes = code_pair(first, i, second, j);
    if constexpr (kSame<Scale, float32>) return codes;
    return multiply_bf16x2(codes, scale_pair(first.scales >> i / P.block * 8, second.scales >> j / P.block * 8));
  }

  // A float32 scale goes in as two bfloat16 terms, so that the result is as good as rounded once.
  __forceinline__ static u32 pair(const auto& first, int i, const auto& second, int j, float row_scale) {
    if constexpr (kSame<Scale, float8_e8m0fnu>) return pair(first, i, second, j);
    const Pair<float> scales{block_scale(first, i) * row_scale, block_scale(second, j) * row_scale};
    const u32 high = round_to_bf16x2(scales[0], scales[1]), codes = code_pair(first, i, second, j);
    const u32 low = round_to_bf16x2(scales[0] - from_bits(high << 16), scales[1] - from_bits(high & 0xffff0000));
    return multiply_add_bf16x2(codes, high, multiply_bf16x2(codes, low));
  }

 private:
  static float block_scale(const auto& run, int i) {
    if constexpr (kSame<Scale, float32>) {
      return kHasBlockScales ? from_bits(run.scales) : 1;
    } else {
      return widen(Scale{u8(run.scales >> i / P.block * 8)});
    }
  }

  static u32 scale_pair(u32 first, u32 second) {
    if constexpr (kSame<Scale, float8_e4m3fn>) {
      const u32 halves = widen_e4m3x2(__byte_perm(first, second, 0x40), 0);
      return round_to_bf16x2(widen_f16(halves), widen_f16(halves >> 16));
    } else {  // byte 0 is subnormal, and byte 255 turns from infinity to NaN
      const u32 powers = max_u16x2((first + (second << 16)) << 7, 0x00400040);
      return multiply_add_bf16x2(powers, 0, powers);
    }
  }

  __forceinline__ static u32 code_pair(const auto& first, int i, const auto& second, int j) {
    if constexpr (kBits == 8) {
      return round_to_bf16x2(byte_value(first, i), byte_value(second, j));
    } else {
      // In place in a bfloat16, a code reads as its value times a tiny power of two, even a subnormal one.
      constexpr int kLowestBit = 7 - P.element.mantissa_bits;
      constexpr u32 kSign = 0x10001 << (kBits - 1), kMagnitude = kSign - 0x10001;
      const u32 groups = kBits == 4 ? halves_of(first.codes[i / 8], i / 4 % 2, second.codes[j / 8], j / 4 % 2)
                                    : halves_of(first.from_bit(i / 2 * 12), 0, second.from_bit(j / 2 * 12), 0);
      const int place = i % kApart * kBits;
      u32 tiny;
      if constexpr (kBits == 4) {  // one product makes a copy for the sign and one for the magnitude
        const u32 code = groups >> place / 8 * 8 & (kSign | kMagnitude) << place % 8;
        tiny = code * (0x1040 >> place % 8) & 0x81c081c0;
      } else {
        tiny = (groups << (16 - kBits - place) & 0x80008000) | (groups >> place & kMagnitude) << kLowestBit;
      }
      return multiply_bf16x2(tiny, two_to_bf16x2(126 + P.element.min_exponent));
    }
  }

  static float byte_value(const auto& run, int i) {
    const u32 word = run.codes[i / 4];
    if constexpr (P.element.is_integer) {  // in the last places of a float whose step is the codes'
      constexpr float kBase = kRounder / (1 << P.element.mantissa_bits);
      return from_bits(__byte_perm(word ^ 0x80808080, to_bits(kBase), 0x7650 + i % 4)) -
             from_bits(to_bits(kBase) + 128);
    } else {
      const u32 halves = P.element.mantissa_bits == 3 ? widen_e4m3x2(word, i % 4 / 2)
                                                      : __byte_perm(word, 0, i % 4 < 2 ? 0x1404 : 0x3424);
      return widen_f16(halves >> i % 2 * 16);
    }
  }
};

// The first channel of a run's pair number `index`, in the order that is cheapest to decode.
template <class Rows>
constexpr int first_of_pair(int index) {
  return index / Rows::kApart * 2 * Rows::kApart + index % Rows::kApart;
}

}  // namespace jbs::attention
