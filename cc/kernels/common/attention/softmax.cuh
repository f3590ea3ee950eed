// These types hold the online softmax and the output accumulator of a thread's two query rows, in NVIDIA's flash
// kernels. `Scheduler::write` reads the results through `final_max`, `final_sum` and `eight_channels`.
#pragma once

#include "common/attention/probabilities.cuh"
#include "common/attention/quantize_qkv.cuh"

namespace jbs::attention {

// Returns `transform` of eight neighbouring channels in a row of an accumulator. A quad of lanes has 32 channels in
// pairs, and trades those.
template <class Out>
__forceinline__ Vector<Out, 8> gather_eight_channels(const auto& accumulator, int half, int index,
                                                     const auto& transform) {
  using Bits = Conditional<sizeof(Out) == 2, u32, u64>;
  Vector<Bits, 4> pairs;
  static_for<4>([&](int i) {
    const float* own = &accumulator.values[16 * index + 4 * i + 2 * half];
    pairs[i] = __builtin_bit_cast(Bits, narrow<Out>(Pair<float>{transform(own[0]), transform(own[1])}));
  });
  return __builtin_bit_cast(Vector<Out, 8>, transposed_in_quad(pairs));
}

// In `Softmax16Bit`, the second matmul accumulates straight into `out`.
template <Features F, int kKeys, int kChannels, class T>
struct Softmax16Bit {
  Probabilities<F, kKeys, T> p;
  Accumulator<kChannels> out{};

  // Makes the probabilities the next operand and rescales `out`. After this, the tile's values may be added to `out`.
  __forceinline__ void cast() {
    p.cast();
    if (p.needs_rescale) static_for<kChannels / 2>([&](int i) { out.values[i] *= p.rescale[half_of(i)]; });
  }

  float final_max(int half) const { return p.row_max[half].value; }
  float final_sum(int half) const { return sum_of_lanes<4>(p.row_sum[half]); }

  template <class Out>
  __forceinline__ Vector<Out, 8> eight_channels(int half, int index, const auto& normalise) const {
    return gather_eight_channels<Out>(out, half, index, normalise);
  }
};

// In `SoftmaxFp8`, each tile's second matmul accumulates from zero into `tile_out`, which `add_tile` then promotes to
// `out` along with its scales. The last eight columns of `tile_out` come from the values' rows of ones, and so hold the
// row sum.
template <Features F, int kChannels>
struct SoftmaxFp8 {
  Pair<float> scales, shifts;
  Probabilities<F, kTileKeys, float8_e4m3fn> p;
  Accumulator<kChannels + 8> tile_out;

  RowMax<16> row_max[2];
  Pair<float> row_sum{};
  Vector<float, kChannels / 2> out{};

  __forceinline__ explicit SoftmaxFp8(const QuantizedQueries<F.head_size>& queries) {
    static_for<2>([&](int half) {
      const Pair<float> both = queries.scale_and_shift[fragment_row() + 8 * half];
      scales[half] = both[0];
      shifts[half] = both[1];
    });
  }

  __forceinline__ void exponentiate(const auto& rows, int first_key, float key_scale) {
    p.exponentiate(rows, first_key, {scales[0] * key_scale, scales[1] * key_scale}, shifts);
  }

  // Promotes `tile_out`, which holds the matmul's result times 2^-kExponentShift.
  template <int kExponentShift = 0>
  __forceinline__ void add_tile(float value_scale) {
    const Pair<float> own = p.operand_max;
    if (__any_sync(~0u, row_max[0].needs_rescale(own[0]) || row_max[1].needs_rescale(own[1]))) {
      const Pair<float> rescale{row_max[0].update(own[0]), row_max[1].update(own[1])};
      static_for<2>([&](int half) { row_sum[half] *= rescale[half]; });
      static_for<kChannels / 2>([&](int i) { out[i] *= rescale[half_of(i)]; });
    }
    Pair<float> weights;
    static_for<2>([&](int half) {
      const float weight = fast_exp2(own[half] - row_max[half].value - (p.kMaxExponent - kExponentShift));
      row_sum[half] = fmaf(tile_out.values[kChannels / 2 + 2 * half], weight, row_sum[half]);
      weights[half] = weight * value_scale;
    });
    static_for<kChannels / 2>([&](int i) { out[i] = fmaf(tile_out.values[i], weights[half_of(i)], out[i]); });
  }

  float final_max(int half) const { return row_max[half].value + (F.has_soft_cap || F.has_bias ? 0 : shifts[half]); }
  float final_sum(int half) const { return row_sum[half]; }

  // Returns eight neighbouring channels of the result, which `QuantizedValues::row_of` has put in this thread.
  template <class Out>
  __forceinline__ Vector<Out, 8> eight_channels(int half, int index, const auto& normalise) const {
    Vector<float, 8> run;
    static_for<8>([&](int i) { run[i] = normalise(out[16 * index + i % 4 * 4 + 2 * half + i / 4]); });
    return narrow<Out>(run);
  }
};

}  // namespace jbs::attention
