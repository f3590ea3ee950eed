// The epilogue: from a thread's float32 sums to its results, two neighbouring channels at a time.
#pragma once

#include "common/numerics.cuh"

namespace jbs {

struct NoBias {};

// Construct it before the mainloop, which then hides its loads.
template <class Decoder, class Bias>
class ScaleAndBias {
 public:
  ScaleAndBias() = default;

  // Channels past the edge read the last one's values; the writer drops their results.
  ScaleAndBias(const float* row_scales, const Bias* bias, int even_channel, int channels) {
    const int even = min(even_channel, channels - 1), odd = min(even_channel + 1, channels - 1);
    scale_ = {__ldg(row_scales + even), __ldg(row_scales + odd)};
    if constexpr (kHasBias) bias_ = {bias[even], bias[odd]};
  }

  Pair<float> operator()(Pair<float> sums) const {
    const Pair<float> scale{scale_.even * Decoder::kSumScale, scale_.odd * Decoder::kSumScale};
    if constexpr (kHasBias) {
      return {fmaf(sums.even, scale.even, widen(bias_.even)), fmaf(sums.odd, scale.odd, widen(bias_.odd))};
    } else {
      return {sums.even * scale.even, sums.odd * scale.odd};
    }
  }

 private:
  static constexpr bool kHasBias = !kSame<Bias, NoBias>;

  Pair<float> scale_;
  Pair<Bias> bias_;
};

}  // namespace jbs
