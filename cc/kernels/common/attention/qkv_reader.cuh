// Readers load and decode queries, keys and values. A row is one head of one token, and a run is up to 32 neighbouring
// channels of a row.
//
// Loading and decoding are separate steps, so that many loads can be in flight. Both readers have these members:
// - `load` returns a run as it is stored, and `row_scale` returns the scale of a whole row, or 1 if there is none.
//   Runs that differ only in a constant number of `later` channels share their address arithmetic.
// - `floats` decodes a run to float32, and `value` decodes one channel of it without the row's scale.
// - `pair` decodes one channel of each of two runs into a word of 16-bit floats, which is what MMA operands are made
//   of. Given the row's scale, it returns their values. Without it, `pair` takes fewer instructions, and leaves that
//   scale and `kDeferredFactor` for the caller to apply.
#pragma once

#include "common/format/bf16_terms.cuh"
#include "common/format/blocks.cuh"
#include "common/format/decode_bf16.cuh"
#include "common/ptx/loads.cuh"

namespace jbs::attention {

// Redirects a column past a row's `kLength` to the row's start. What is read there meets zeros in the query, or is
// dropped.
template <int kLength, int kHeadSize>
inline u32 within_row(u32 column) {
  return kLength >= kHeadSize || column < kLength ? column : 0;
}

// Returns a word made of one 16-bit half of `first` and one of `second`.
inline u32 halves_of(const u32& first, int first_half, const u32& second, int second_half) {
  if (&first == &second && first_half < second_half) return first;
  return __byte_perm(first, second, (first_half ? 0x32 : 0x10) | (second_half ? 0x7600 : 0x5400));
}

// A `PlainReader` reads unquantized rows of `kLength` channels, for a kernel whose heads have `kHeadSize`.
template <class T, int kLength, int kHeadSize>
struct PlainReader {
  static constexpr int kBits = 8 * sizeof(T), kPairStride = 1;
  static constexpr bool kHasRowScales = false, kHasExtremeScales = false;
  static constexpr float kDeferredFactor = 1;
  using Decoded = T;

  static constexpr int exact_terms(bool) { return kExactTerms<T>; }

  const T* data;

  template <int kCount>
  using Run = Vector<u32, kCount * sizeof(T) / 4>;

  template <int kCount, bool kIsReadOnce = false>
  Run<kCount> load(Row row, u32 column, int later = 0) const {
    if (kLength < kHeadSize) {
      column = within_row<kLength, kHeadSize>(column + later);
      later = 0;
    }
    return load_from_row<kCount * sizeof(T), kLength / kCount, kIsReadOnce>(data, row, column / kCount, later / kCount);
  }
  float row_scale(u32) const { return 1; }
  void prefetch(u32 row) const { prefetch_row<kLength * sizeof(T)>(data, row); }

  template <int kCount>
  static Vector<float, kCount> floats(const Run<kCount>& run, float) {
    return widen(__builtin_bit_cast(Vector<T, kCount>, run));
  }

  static float value(const auto& run, int i) {
    if constexpr (kSame<T, float32>) {
      return from_bits(run[i]);
    } else {
      return widen(T{u16(run[i / 2] >> i % 2 * 16)});
    }
  }

  static u32 pair(const auto& first, int i, const auto& second, int j, auto...) {
    return halves_of(first[i / 2], i % 2, second[j / 2], j % 2);
  }
};

// Moderate MX scales are those from 2^-55 to 2^64, whose bytes have a `scale_extremity` of up to `kModerateScales`. The
// others are extreme: for FP4 and FP6, `pair` decodes them correctly only if it is given a row scale.
constexpr u32 kModerateScales = 55 + 64;
inline u32 scale_extremity(u32 byte) { return byte - (127 - 55); }

// A `Packing` is the layout of a quantized row.
struct Packing {
  Encoding element;
  int length, row_bytes;  // a row's channels, and the bytes of its codes
  int block, row_blocks;  // the channels that share a scale, and a row's scales
};

// A `PackedReader` decodes quantized rows to bfloat16. An element is its code, times its block's scale, times its
// row's.
template <Packing P, class Scale, int kHeadSize>
struct PackedReader {
  static constexpr int kBits = P.element.bits;
  // `pair` needs two channels whose indices are equal modulo `kPairStride`, and is cheapest for those exactly that far
  // apart.
  static constexpr int kPairStride = kBits == 4 ? 4 : kBits == 6 ? 2 : 1;
  static constexpr bool kHasBlockScales = !kSame<Scale, float32> || P.row_blocks > 1;
  static constexpr bool kHasRowScales = kSame<Scale, float8_e4m3fn> || !kHasBlockScales;
  static constexpr bool kIsMx = kSame<Scale, float8_e8m0fnu>;
  // Once its bits are in place in a bfloat16, an FP4 or FP6 code reads as its value times 2^-kExponentShift, even if it
  // is subnormal. A scale has the range for only a part of the inverse, and an MX scale only if it is moderate. The
  // remaining 2^kDeferredShift is left to the caller.
  static constexpr int kExponentShift = kBits == 8 ? 0 : 126 + P.element.min_exponent;
  static constexpr int kDeferredShift = kBits == 8 ? 0 : kIsMx ? 63 : 8;
  static constexpr float kDeferredFactor = 1ull << kDeferredShift;
  static constexpr bool kHasExtremeScales = kIsMx && kDeferredShift > 0;
  using Decoded = bfloat16;

  // Returns how many bfloat16 terms hold an element exactly. One term holds a code times a one-byte scale.
  static constexpr int exact_terms(bool with_row_scale) {
    return (kHasRowScales ? with_row_scale : !kIsMx) ? kExactTerms<float32> : 1;
  }

  const u8* data;
  const StoredScale<Scale>* scales;
  const float* tensor_scales;

  template <int kCount>
  struct Run {
    Vector<u32, ceil_div(kCount* kBits, 32)> codes;
    u32 scales;  // the bits of a float32, or a byte for each block

    u32 from_bit(int bit) const {
      const int word = bit / 32, last = sizeof(codes) / 4 - 1;
      return __funnelshift_r(codes[word], codes[smaller(word + 1, last)], bit % 32);
    }
    u32 scale_byte(int i) const { return scales >> i / P.block * 8; }
  };

  template <int kCount, bool kIsReadOnce = false>
  __forceinline__ Run<kCount> load(Row row, u32 column, int later = 0) const {
    constexpr int kBytes = kCount * kBits / 8, kBlocks = ceil_div(kCount, P.block);
    if (P.length < kHeadSize || later % P.block != 0) {
      column = within_row<P.length, kHeadSize>(column + later);
      later = 0;
    }
    Run<kCount> run{
        load_from_row<kBytes, P.row_bytes / kBytes, kIsReadOnce>(data, row, column / kCount, later / kCount)};
    if constexpr (kHasBlockScales) {
      run.scales = load_from_row<kBlocks * sizeof(Scale), P.row_blocks / kBlocks, kIsReadOnce>(
          scales, row, column / (kBlocks * P.block), later / (kBlocks * P.block))[0];
    }
    return run;
  }

  void prefetch(u32 row) const {
    prefetch_row<P.row_bytes>(data, row);
    prefetch_row<P.row_blocks * sizeof(Scale)>(scales, row);
    if constexpr (kHasRowScales && kHasBlockScales) prefetch_row<sizeof(float)>(tensor_scales, row);
  }

  float row_scale(u32 row) const {
    if constexpr (!kHasBlockScales) return from_bits(load_now<u32>(&scales[row]));
    return kHasRowScales ? from_bits(load_now<u32>(&tensor_scales[row])) : 1;
  }

  template <int kCount>
  static Vector<float, kCount> floats(const Run<kCount>& run, float row_scale) {
    Vector<float, kCount> values;
    static_for<kCount>([&](int i) { values[i] = value(run, i) * row_scale; });
    return values;
  }

  static float value(const auto& run, int i) {
    return decode(P.element, run.from_bit(i * kBits)) * block_scale(run, i);
  }

  __forceinline__ static u32 pair(const auto& first, int i, const auto& second, int j) {
    if constexpr (kSame<Scale, float32>) {
      return kHasBlockScales ? pair(first, i, second, j, 1.f) : placed(first, i, second, j);
    }
    u32 scales;
    if constexpr (kIsMx) {
      scales = (kHasExtremeScales ? raised_mx_pair : mx_pair)(first.scale_byte(i), second.scale_byte(j));
    } else if (&first == &second) {  // one conversion serves both of a run's blocks
      scales = i < P.block ? both_low(e4m3_pair(first.scales)) : both_high(e4m3_pair(first.scales));
    } else {
      scales = e4m3_pair(__byte_perm(first.scale_byte(i), second.scale_byte(j), 0x40));
    }
    return multiply_bf16x2(placed(first, i, second, j), scales);
  }

  // Decodes a pair with all of its scales. A float32 scale goes in as two bfloat16 terms, so that the result is as good
  // as rounded once.
  __forceinline__ static u32 pair(const auto& first, int i, const auto& second, int j, float row_scale) {
    u32 codes = placed(first, i, second, j);
    if constexpr (kExponentShift > 0) codes = multiply_bf16x2(codes, two_to_bf16x2(kExponentShift));
    if constexpr (kIsMx) return multiply_bf16x2(codes, mx_pair(first.scale_byte(i), second.scale_byte(j)));
    const Pair<float> scales{block_scale(first, i) * row_scale, block_scale(second, j) * row_scale};
    const u32 high = round_to_bf16x2(scales[0], scales[1]);
    const u32 low = round_to_bf16x2(scales[0] - from_bits(high << 16), scales[1] - from_bits(high & 0xffff0000));
    return multiply_add_bf16x2(codes, high, multiply_bf16x2(codes, low));
  }

 private:
  static float block_scale(const auto& run, int i) {
    if constexpr (kSame<Scale, float32>) {
      return kHasBlockScales ? from_bits(run.scales) : 1;
    } else {
      return kIsMx ? widen(Scale{u8(run.scale_byte(i))}) : widen_f16(widen_e4m3x2(run.scale_byte(i), 0));
    }
  }

  // Returns two E8M0 scales as bfloat16. Byte 0 becomes a subnormal, and byte 255 turns from infinity into NaN.
  static u32 mx_pair(u32 first, u32 second) {
    const u32 powers = max_u16x2(first + (second << 16) << 7, 0x00400040);
    return multiply_add_bf16x2(powers, 0, powers);
  }

  // Returns two moderate E8M0 scales, times the part of 2^kExponentShift that is not deferred.
  static u32 raised_mx_pair(u32 first, u32 second) {
    return first + (second << 16) + (kExponentShift - kDeferredShift) * 0x10001 << 7;
  }

  // Returns two E4M3 scales, times the part of 2^kExponentShift that is not deferred.
  static u32 e4m3_pair(u32 bytes) {
    const u32 halves = widen_e4m3x2(bytes, 0);
    return multiply_bf16x2(round_to_bf16x2(widen_f16(halves), widen_f16(halves >> 16)),
                           two_to_bf16x2(kExponentShift - kDeferredShift));
  }

  // Returns two codes as bfloat16, times 2^-kExponentShift.
  __forceinline__ static u32 placed(const auto& first, int i, const auto& second, int j) {
    if constexpr (kBits == 8) {
      return round_to_bf16x2(byte_value(first, i), byte_value(second, j));
    } else if constexpr (kBits == 6) {
      const u32 groups = halves_of(first.from_bit(i / 2 * 12), 0, second.from_bit(j / 2 * 12), 0);
      const int place = i % 2 * 6;
      return (groups << (10 - place) & 0x80008000) | (groups >> place & 0x001f001f) << (7 - P.element.mantissa_bits);
    } else {  // one rotation puts every magnitude nine bits below its sign, and a byte has room for two such codes
      const u32 groups = halves_of(first.codes[i / 8], i / 4 % 2, second.codes[j / 8], j / 4 % 2);
      const u32 rotated = __funnelshift_r(groups, groups, 6), low = select_bits(0x00880088, groups, rotated);
      const u32 spread = i % 4 < 2 ? __funnelshift_l(low, low, 8) : select_bits(0x88008800, groups, rotated);
      return spread << (i % 2 == 0 ? 4 : 0) & 0x81c081c0;
    }
  }

  static float byte_value(const auto& run, int i) {
    const u32 word = run.codes[i / 4];
    if constexpr (P.element.is_integer) {  // the code goes in the last places of a float whose step is the codes' step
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

// Returns the first channel of a run's pair number `index`, in the order that is cheapest to decode.
template <class Reader>
constexpr int first_of_pair(int index) {
  return index / Reader::kPairStride * 2 * Reader::kPairStride + index % Reader::kPairStride;
}

}  // namespace jbs::attention
