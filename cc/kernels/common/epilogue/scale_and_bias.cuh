// This file turns a thread's float32 accumulators into `x @ w + bias`, for two adjacent n at a time.
#pragma once

#include "common/util/vector.cuh"

namespace jbs {

struct NoBias {};

// A `ScaleAndBias` holds the weight's row scales and the biases at two adjacent n. Construct it before the mainloop,
// which then hides the latency of its loads.
//
// Accumulators are multiplied by the row scale times `Mainloop::kAccScale`, unless `Mainloop::kScalesRows` says that
// the mainloop has applied the row scales itself.
template <class Mainloop, class Bias>
class ScaleAndBias {
 public:
  ScaleAndBias() = default;

  // Columns past the edge read the last column's values. The writer drops their results.
  ScaleAndBias(const float* row_scales, const Bias* bias, int even_n, int n) {
    const int even = min(even_n, n - 1), odd = min(even_n + 1, n - 1);
    if constexpr (!Mainloop::kScalesRows) scale_ = {__ldg(row_scales + even), __ldg(row_scales + odd)};
    if constexpr (kHasBias) bias_ = {bias[even], bias[odd]};
  }

  // Returns the scales and biases that another lane holds. The whole warp must call it.
  ScaleAndBias of_lane(int lane) const {
    ScaleAndBias other;
    static_for<2>([&](int i) {
      other.scale_[i] = __shfl_sync(~0u, scale_[i], lane);
      if constexpr (kHasBias) other.bias_[i] = narrow<Bias>(__shfl_sync(~0u, widen(bias_[i]), lane));
    });
    return other;
  }

  Pair<float> operator()(float even_acc, float odd_acc) const { return {apply(even_acc, 0), apply(odd_acc, 1)}; }

 private:
  static constexpr bool kHasBias = !kSame<Bias, NoBias>;

  float apply(float acc, int column) const {
    const float scale = Mainloop::kScalesRows ? 1.f : scale_[column] * Mainloop::kAccScale;
    if constexpr (kHasBias) {
      return fmaf(acc, scale, widen(bias_[column]));
    } else {
      return acc * scale;
    }
  }

  Pair<float> scale_;
  Pair<Bias> bias_;
};

}  // namespace jbs
