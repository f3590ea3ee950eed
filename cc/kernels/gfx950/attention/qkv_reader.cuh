// Readers load and decode queries, keys and values, eight channels of a row at a time. A row is one head of one token,
// and reads as zeros past its length. `load` returns the type `Decoded`, and `floats` returns float32.
#pragma once

#include "common/format/bf16_terms.cuh"
#include "common/format/blocks.cuh"
#include "gfx950/decoder.cuh"

namespace jbs::gfx950 {

// A `PlainReader` reads unquantized rows of `kLength` channels, for a kernel whose heads have `kHeadSize`.
template <class T, int kLength, int kHeadSize>
struct PlainReader {
  using Decoded = T;
  static constexpr int kTerms = kExactTerms<T>;

  const T* data;

  __forceinline__ Vector<T, 8> load(u64 row, int channel) const {
    if (kLength < kHeadSize && channel >= kLength) return {};
    return load_vector<Vector<T, 8>>(data + row * kLength + channel);
  }
  __forceinline__ Vector<float, 8> floats(u64 row, int channel) const { return widen(load(row, channel)); }
};

// A `Packing` is the layout of a quantized row.
struct Packing {
  Encoding element;
  int length, row_bytes;  // a row's channels, and the bytes of its codes
  int block, row_blocks;  // the channels that share a scale, and a row's scales
};

// A `PackedReader` decodes quantized rows. An element is its code, times its block's scale, and in NVFP4 times its
// row's.
template <Packing P, class Scale, int kHeadSize>
struct PackedReader {
  using Decoded = bfloat16;
  static constexpr int kTerms = kSame<Scale, float8_e8m0fnu> ? 1 : kExactTerms<float32>;

  const u8* data;
  const StoredScale<Scale>* scales;
  const float* tensor_scales;

  __forceinline__ Vector<bfloat16, 8> load(u64 row, int channel) const {
    if (P.length < kHeadSize && channel >= P.length) return {};
    return decode_eight<P.element, 0>(codes(row, channel), scale(row, channel));
  }

  __forceinline__ Vector<float, 8> floats(u64 row, int channel) const {
    if (P.length < kHeadSize && channel >= P.length) return {};
    Vector<float, 8> values = widen(decode_eight<P.element, 0>(codes(row, channel), 1.f));
    static_for<8>([&](int i) { values[i] *= scale(row, channel); });
    return values;
  }

 private:
  __forceinline__ Vector<u32, 2> codes(u64 row, int channel) const {
    Vector<u32, 2> words{};
    __builtin_memcpy(&words, data + row * P.row_bytes + channel / 8 * P.element.bits, P.element.bits);
    return words;
  }

  __forceinline__ float scale(u64 row, int channel) const {
    const float block = widen(Scale{scales[row * P.row_blocks + channel / P.block]});
    return kSame<Scale, float8_e4m3fn> ? block * tensor_scales[row] : block;
  }
};

// Returns eight channels as `kTerms` terms of type T apiece.
template <class T, int kTerms, class Reader>
__forceinline__ Vector<Vector<T, 8>, kTerms> load_terms(const Reader& reader, u64 row, int channel) {
  if constexpr (kTerms == 1 && kSame<typename Reader::Decoded, T>) {
    return {reader.load(row, channel)};
  } else {
    const Vector<float, 8> values = reader.floats(row, channel);
    Vector<Vector<u32, 4>, kTerms> words;
    static_for<4>([&](int i) {
      const auto terms = split_into_terms<kTerms>(values[2 * i], values[2 * i + 1]);
      static_for<kTerms>([&](int term) { words[term][i] = terms[term]; });
    });
    return __builtin_bit_cast(Vector<Vector<T, 8>, kTerms>, words);
  }
}

}  // namespace jbs::gfx950
