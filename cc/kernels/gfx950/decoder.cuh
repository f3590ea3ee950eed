// This header prepares packed codes for an MFMA. It names their format for the scaled MFMA, or decodes them to
// bfloat16.
#pragma once

#include "common/format/codes.cuh"
#include "common/util/vector.cuh"
#include "gfx950/instructions.cuh"

namespace jbs::gfx950 {

constexpr CodeFormat code_format(Encoding e) {
  if (e.bits == 8) return e.mantissa_bits == 3 ? kE4M3 : kE5M2;
  if (e.bits == 6) return e.mantissa_bits == 3 ? kE2M3 : kE3M2;
  return kE2M1;
}

// Returns the eight codes from index `kFirst` on, decoded and multiplied by `scale`.
template <Encoding E, int kFirst, int kWords>
__forceinline__ Vector<bfloat16, 8> decode_eight(const Vector<u32, kWords>& codes, float scale) {
  const auto value = [&](int index) {
    const int word = index * E.bits / 32, shift = index * E.bits % 32;
    return decode(E, codes[word] >> shift | (shift + E.bits > 32 ? codes[word + 1] << (32 - shift) : 0));
  };
  Vector<float, 8> values;
  static_for<4>([&](auto i) {
    constexpr int kIndex = kFirst + 2 * i.value, kInWord = 32 / E.bits;
    Registers<float, 2> pair;
    if constexpr (E.is_integer || E.bits == 6) {
      pair = {value(kIndex), value(kIndex + 1)};
    } else {
      pair = widen_pair<code_format(E), kIndex % kInWord / 2>(codes[kIndex / kInWord]);
    }
    values[2 * i] = pair[0] * scale;
    values[2 * i + 1] = pair[1] * scale;
  });
  return narrow<bfloat16>(values);
}

}  // namespace jbs::gfx950
