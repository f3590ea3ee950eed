// Expands a packed array, along either axis.
#pragma once

#include "common/quantize/partition.cuh"

namespace jbs {

// Neighbouring lanes write neighbouring values. `tensor_scales` may be nullptr. The limit is that of `dequantize` in
// jax_blockscale/reference/dequantize.py.
template <Sweep S, class Scale, u32 kLimitBits, class T>
__forceinline__ void dequantize(const u8* data, const void* scales, auto tensor_scales, T* out, const Matrices& m) {
  constexpr int kBits = S.element.bits, kEachScale = S.block == 0 ? S.run : smaller(S.block, S.run);
  const Corner corner = corner_of<S>(m, blockIdx.x);
  const int row = corner.row + (S.is_transposed ? threadIdx.x % S.rows : threadIdx.x / S.row_threads());
  const int column = corner.column + (S.is_transposed ? threadIdx.x / S.rows : threadIdx.x % S.row_threads()) * S.run;
  if (row >= m.rows || column >= m.length) return;

  const auto codes_at = [&](int first) { return data + codes_offset<S>(m, corner.matrix, row, first); };
  const auto scale_at = [&](int first) {
    return widen(static_cast<const Scale*>(scales)[scale_offset<S>(m, corner.matrix, row, first)]);
  };
  float tensor_scale = 1;
  if constexpr (!kSame<decltype(tensor_scales), decltype(nullptr)>) {
    tensor_scale = tensor_scales[u64(corner.matrix) * m.rows + row];
  }

  const float limit = from_bits(kLimitBits);
  bool may_saturate = false;
  Vector<float, S.run> values{};
  static_for<S.run / kEachScale>([&](int part) {
    const int first = column + part * kEachScale;
    if (part > 0 && first >= m.length) return;
    const auto bytes = load_vector<Vector<u8, kEachScale * kBits / 8>>(codes_at(first));
    const float scale = scale_at(first);
    may_saturate |= kLimitBits != kInfinityBits && S.element.may_exceed(limit, scale * tensor_scale);
    static_for<kEachScale>([&](int i) {
      values[part * kEachScale + i] = decode(S.element, code_at(bytes.values, i, kBits)) * scale * tensor_scale;
    });
  });

  T* to = out + plain_offset<S>(m, corner.matrix, row, column);
  const Vector<T, S.run> narrowed = narrow<T>(values);
  if constexpr (S.is_aligned && !S.is_transposed) {
    store_vector(to, narrowed);
  } else {
    static_for<S.run>([&](int i) {
      if (column + i < m.length) to[u64(S.is_transposed ? m.rows : 1) * i] = narrowed[i];
    });
  }

  // The rare values that saturate are written again, which costs the others no registers.
#pragma unroll 1
  for (int i = 0; may_saturate && i < smaller(S.run, m.length - column); ++i) {
    const int first = column + i / kEachScale * kEachScale;
    const float code = decode(S.element, code_at(codes_at(first), i % kEachScale, kBits));
    const float value = code * scale_at(first) * tensor_scale, half = code / 2 * scale_at(first) * tensor_scale;
    if (fabsf(value) > limit && fabsf(half) <= limit)
      to[u64(S.is_transposed ? m.rows : 1) * i] = narrow<T>(copysignf(limit, value));
  }
}

}  // namespace jbs
