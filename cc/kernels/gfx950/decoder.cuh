// Packed codes to the operands of a 16-bit MFMA.
#pragma once

#include "common/codes.cuh"
#include "common/vector.cuh"

namespace jbs::gfx950 {

// The eight codes from number `first` on, times `scale`.
template <Encoding E, int kWords>
__forceinline__ Vector<bfloat16, 8> decode_eight(const Vector<u32, kWords>& codes, int first, float scale) {
  Vector<float, 8> values;
  static_for<8>([&](int i) {
    const int word = (first + i) * E.bits / 32, shift = (first + i) * E.bits % 32;
    const u32 code = codes[word] >> shift | (shift + E.bits > 32 ? codes[word + 1] << (32 - shift) : 0);
    values[i] = decode(E, code) * scale;
  });
  return narrow<bfloat16>(values);
}

}  // namespace jbs::gfx950
