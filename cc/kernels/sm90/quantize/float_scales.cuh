// This kernel quantizes a plain matrix to E4M3 under a float32 scale for each 128 of K, in the form that Hopper's
// matmul reads. A CTA takes one scale group of 128 rows. row_pairs.cuh defines the terms.
#pragma once

#include "sm90/quantize/row_pairs.cuh"

namespace jbs::sm90 {

// `kBlockRows` rows share a scale: one, or all of the CTA's. `scales` is [matrices, groups, blocks of rows].
template <OperandPartition P, int kBlockRows, class T>
__forceinline__ void quantize_groups(const T* x, auto spans, u8* codes, float* scales, const OperandShape& shape) {
  static_assert(P.runs * kRun == kGroupK && (kBlockRows == 1 || kBlockRows == 2 * P.pairs));
  const RowPair<P, T> rows(shape, spans);
  if (rows.span.first >= rows.span.end) return;
  const int column = rows.run() * kRun;
  const auto runs = rows.load(x, column);

  // Find the largest magnitude under each row's scale.
  Pair<float> amax{largest_magnitude(runs[0]), largest_magnitude(runs[1])};
  if constexpr (kBlockRows == 1) {
    __shared__ Pair<float> of_runs[P.runs][P.pairs];
    of_runs[rows.run()][rows.pair()] = amax;
    __syncthreads();
    static_for<P.runs>([&](int run) {
      const Pair<float> other = of_runs[run][rows.pair()];
      amax = {max_or_nan(amax[0], other[0]), max_or_nan(amax[1], other[1])};
    });
  } else {
    amax[0] = amax[1] = max_of_block<P.pairs * P.runs>(max_or_nan(amax[0], amax[1]));
  }

  // Encode and store.
  Pair<RunCodes> encoded;
  static_for<2>([&](int row) {
    const auto scale = choose_scale(float32{}, P.element, Rule::kNearest, amax[row], runs[row], 1.f);
    encoded[row] = encode_under_float_scale(P.element, scale, amax[row], runs[row]);
    if (!scale.is_finite) encoded[row] = {};
    if (const u32 index = rows.even_row + row; column == 0 && index % kBlockRows == 0 && index < shape.rows) {
      const u64 group = u64(rows.matrix) * (shape.capacity / kGroupK) + rows.span.to / kGroupK;
      scales[group * ceil_div(shape.rows, kBlockRows) + index / kBlockRows] = scale.stored;
    }
  });
  rows.store(codes, column, encoded);
}

}  // namespace jbs::sm90
