// Reads queries, keys and values, eight channels of a row at a time. A row is one head of one token, and has zeros
// past its length.
#pragma once

#include "common/blocks.cuh"
#include "gfx950/decoder.cuh"

namespace jbs::gfx950 {

template <class T, int kLength, int kHeadSize>
struct PlainRows {
  const T* data;

  __forceinline__ Vector<T, 8> load(u64 row, int channel) const {
    if (kLength < kHeadSize && channel >= kLength) return {};
    return load_vector<Vector<T, 8>>(data + row * kLength + channel);
  }
};

struct Packing {
  Encoding element;
  int length, row_bytes;
  int block, row_blocks;
};

template <Packing P, class Scale, int kHeadSize>
struct PackedRows {
  const u8* data;
  const StoredScale<Scale>* scales;
  const float* tensor_scales;

  __forceinline__ Vector<bfloat16, 8> load(u64 row, int channel) const {
    if (P.length < kHeadSize && channel >= P.length) return {};
    Vector<u32, 2> codes{};
    __builtin_memcpy(&codes, data + row * P.row_bytes + channel / 8 * P.element.bits, P.element.bits);
    float scale = widen(Scale{scales[row * P.row_blocks + channel / P.block]});
    if constexpr (kSame<Scale, float8_e4m3fn>) scale *= tensor_scales[row];
    return decode_eight<P.element, 0>(codes, scale);
  }
};

}  // namespace jbs::gfx950
