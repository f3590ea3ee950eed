// Expands a packed array, along either axis.
#pragma once

#include "common/runs.cuh"

namespace jbs {

// Neighbouring lanes write neighbouring values. `tensor_scales` may be nullptr.
template <Sweep S, class Scale, class T>
__forceinline__ void dequantize(const u8* data, const void* scales, auto tensor_scales, T* out, const Matrices& m) {
  constexpr int kBits = S.element.bits, kEachScale = S.block == 0 ? S.run : smaller(S.block, S.run);
  const Corner corner = corner_of<S>(m, blockIdx.x);
  const int row = corner.row + (S.is_transposed ? threadIdx.x % S.rows : threadIdx.x / S.row_threads());
  const int column = corner.column + (S.is_transposed ? threadIdx.x / S.rows : threadIdx.x % S.row_threads()) * S.run;
  if (row >= m.rows || column >= m.length) return;

  Vector<float, S.run> values{};
  static_for<S.run / kEachScale>([&](int part) {
    const int first = column + part * kEachScale;
    if (part > 0 && first >= m.length) return;
    const auto bytes =
        load_vector<Vector<u8, kEachScale * kBits / 8>>(data + codes_offset<S>(m, corner.matrix, row, first));
    const float scale = widen(static_cast<const Scale*>(scales)[scale_offset<S>(m, corner.matrix, row, first)]);
    static_for<kEachScale>([&](int i) {
      float& value = values[part * kEachScale + i] = decode(S.element, code_at(bytes.values, i, kBits)) * scale;
      if constexpr (!kSame<decltype(tensor_scales), decltype(nullptr)>) {
        value *= tensor_scales[u64(corner.matrix) * m.rows + row];
      }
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
}

}  // namespace jbs
