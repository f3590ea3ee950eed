// The running softmax and result of a thread's two lines, for 16-bit operands and for 8-bit ones.
#pragma once

#include "common/attention/probabilities.cuh"
#include "common/attention/quantize_qkv.cuh"

namespace jbs::attention {

template <Features F, int kKeys, int kChannels, class T>
struct WideSoftmax {
  Probabilities<F, kKeys, T> p;
  Accumulator<kChannels> out{};

  // After this, the tile's values may be added to `out`.
  __forceinline__ void cast() {
    p.cast();
    if (p.has_risen) static_for<kChannels / 2>([&](int i) { out.values[i] *= p.factors[half_of(i)]; });
  }

  float top(int half) const { return p.tops[half].value; }
  float sum(int half) const { return sum_of_lanes<4>(p.sums[half]); }

  // Four lanes trade their pairs of 32 channels, so that each has eight neighbours.
  template <class Out>
  __forceinline__ Vector<Out, 8> eight_channels(int half, int index, const auto& normalise) const {
    using Bits = Conditional<sizeof(Out) == 2, u32, u64>;
    Vector<Bits, 4> pairs;
    static_for<4>([&](int i) {
      const float* own = &out.values[16 * index + 4 * i + 2 * half];
      pairs[i] = __builtin_bit_cast(Bits, narrow<Out>(Pair<float>{normalise(own[0]), normalise(own[1])}));
    });
    return __builtin_bit_cast(Vector<Out, 8>, transposed_in_quad(pairs));
  }
};

// Each tile's product with its values is summed from zero, and then added along with its scales.
template <Features F, int kChannels>
struct EightBitSoftmax {
  Pair<float> scales, shifts;
  Probabilities<F, kTileKeys, float8_e4m3fn> p;
  Accumulator<kChannels + 8> tile_out;

  Top<16> tops[2];
  Pair<float> sums{};
  Vector<float, kChannels / 2> out{};

  __forceinline__ explicit EightBitSoftmax(const RoundedQueries<F.head_size>& queries) {
    static_for<2>([&](int half) {
      const Pair<float> both = queries.scale_and_shift[first_row() + 8 * half];
      scales[half] = both[0], shifts[half] = both[1];
    });
  }

  __forceinline__ void stage(const auto& lines, int first_key, float key_scale) {
    p.stage(lines, first_key, {scales[0] * key_scale, scales[1] * key_scale}, shifts);
  }

  // `tile_out` holds the products times 2^-kLift.
  template <int kLift = 0>
  __forceinline__ void add_tile(float value_scale) {
    const Pair<float> own = p.operand_tops;
    if (__any_sync(~0u, tops[0].is_passed_by(own[0]) || tops[1].is_passed_by(own[1]))) {
      const Pair<float> factors{tops[0].raise(own[0]), tops[1].raise(own[1])};
      static_for<2>([&](int half) { sums[half] *= factors[half]; });
      static_for<kChannels / 2>([&](int i) { out[i] *= factors[half_of(i)]; });
    }
    Pair<float> weights;
    static_for<2>([&](int half) {
      const float weight = fast_exp2(own[half] - tops[half].value - (p.kTopExponent - kLift));
      sums[half] = fmaf(tile_out.values[kChannels / 2 + 2 * half], weight, sums[half]);
      weights[half] = weight * value_scale;
    });
    static_for<kChannels / 2>([&](int i) { out[i] = fmaf(tile_out.values[i], weights[half_of(i)], out[i]); });
  }

  float top(int half) const { return tops[half].value + (F.has_cap || F.has_bias ? 0 : shifts[half]); }
  float sum(int half) const { return sums[half]; }

  template <class Out>
  __forceinline__ Vector<Out, 8> eight_channels(int half, int index, const auto& normalise) const {
    Vector<float, 8> run;
    static_for<8>([&](int i) { run[i] = normalise(out[16 * index + i % 4 * 4 + 2 * half + i / 4]); });
    return narrow<Out>(run);
  }
};

}  // namespace jbs::attention
