// This kernel dequantizes a packed array whose blocks lie along either axis.
#pragma once

#include "common/quantize/partition.cuh"

namespace jbs {

// Dequantizes one run in each thread, such that adjacent lanes write adjacent values. `tensor_scales` may be nullptr.
// `kLimitBits` is the float32 at which values saturate, as `dequantize` in jax_blockscale/reference/dequantize.py
// defines it.
template <Partition P, class Scale, u32 kLimitBits, class T>
__forceinline__ void dequantize(const u8* data, const void* scales, auto tensor_scales, T* out, const Matrices& m) {
  constexpr int kBits = P.element.bits, kEachScale = P.block == 0 ? P.run : smaller(P.block, P.run);
  const TileOrigin origin = origin_of<P>(m, blockIdx.x);
  const int row = origin.row + (P.is_transposed ? threadIdx.x % P.rows : threadIdx.x / P.row_threads());
  const int column = origin.column + (P.is_transposed ? threadIdx.x / P.rows : threadIdx.x % P.row_threads()) * P.run;
  if (row >= m.rows || column >= m.length) return;

  const auto codes_at = [&](int first) { return data + codes_offset<P>(m, origin.matrix, row, first); };
  const auto scale_at = [&](int first) {
    return widen(static_cast<const Scale*>(scales)[scale_offset<P>(m, origin.matrix, row, first)]);
  };
  float tensor_scale = 1;
  if constexpr (!kSame<decltype(tensor_scales), decltype(nullptr)>) {
    tensor_scale = tensor_scales[u64(origin.matrix) * m.rows + row];
  }

  // Decode the run, a scale at a time.
  const float limit = from_bits(kLimitBits);
  bool may_saturate = false;
  Vector<float, P.run> values{};
  static_for<P.run / kEachScale>([&](int subrun) {
    const int first = column + subrun * kEachScale;
    if (subrun > 0 && first >= m.length) return;
    const auto bytes = load_vector<Vector<u8, kEachScale * kBits / 8>>(codes_at(first));
    const float scale = scale_at(first);
    may_saturate |= kLimitBits != kInfinityBits && P.element.may_exceed(limit, scale * tensor_scale);
    static_for<kEachScale>([&](int i) {
      values[subrun * kEachScale + i] = decode(P.element, code_at(bytes.values, i, kBits)) * scale * tensor_scale;
    });
  });

  T* to = out + plain_offset<P>(m, origin.matrix, row, column);
  const Vector<T, P.run> narrowed = narrow<T>(values);
  if constexpr (P.is_aligned && !P.is_transposed) {
    store_vector(to, narrowed);
  } else {
    static_for<P.run>([&](int i) {
      if (column + i < m.length) to[u64(P.is_transposed ? m.rows : 1) * i] = narrowed[i];
    });
  }

  // The rare values that saturate are written again, which costs the usual path no registers.
#pragma unroll 1
  for (int i = 0; may_saturate && i < smaller(P.run, m.length - column); ++i) {
    const int first = column + i / kEachScale * kEachScale;
    const float code = decode(P.element, code_at(codes_at(first), i % kEachScale, kBits));
    const float value = code * scale_at(first) * tensor_scale, half = code / 2 * scale_at(first) * tensor_scale;
    if (fabsf(value) > limit && fabsf(half) <= limit) {
      to[u64(P.is_transposed ? m.rows : 1) * i] = narrow<T>(copysignf(limit, value));
    }
  }
}

}  // namespace jbs
