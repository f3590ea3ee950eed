// A consumer's two products and its running result, for 16-bit operands and for 8-bit ones.
//
// `start_*` commits a group of MMAs, and `finish_*` follows the wait for it and releases the tile that it read. The
// source generator writes `multiply_keys` and `multiply_values`, as it does `mma`.
#pragma once

#include "common/attention/eight_bit.cuh"
#include "sm90/attention/probabilities.cuh"

namespace jbs::attention {

// Rows of 16-bit values, cut into swizzled panels of 64 channels.
template <int kRows, int kHeadSize>
struct Panels {
  static constexpr int kCount = kHeadSize / 64;

  ActivationTile<kRows> panels[kCount];

  static constexpr int slice_offset(int slice) { return slice / 4 * sizeof(panels[0]) + slice % 4 * kSliceBytes; }
  void* piece(int row, int index) { return &panels[index / 8].rows[row][(index % 8 ^ row % 8) * 16]; }
};

template <Flash C, Features F, class T>
class WideProducts {
 public:
  static constexpr bool kAlignsTiles = false;
  using Queries = Panels<C.queries(), F.head_size>;
  using Keys = Panels<C.keys, F.head_size>;
  using Values = Keys;

  __forceinline__ WideProducts(const Queries& queries, int group) : queries_(queries.panels[0].rows[64 * group]) {}

  __forceinline__ void start_logits(const Keys& keys) {
    const Descriptor tile(&keys);
    pin(p_.staged), pin(out_), begin_mma_group();
    static_for<F.head_size / 16>([&](auto slice) {
      multiply_keys<slice != 0>(p_.staged, queries_.swizzled(Queries::slice_offset(slice)),
                                tile.swizzled(Keys::slice_offset(slice)));
    });
    commit_mma_group();
  }

  __forceinline__ void finish_logits(auto& ring) { pin(p_.staged), ring.release_current(); }
  __forceinline__ void stage(const auto& lines, int first_key) { p_.stage(lines, first_key), pin(p_.staged); }
  // Always true, though the compiler cannot tell.
  bool has_staged() const { return p_.sums[0] + p_.sums[1] != -1; }

  __forceinline__ void cast() {
    p_.cast();
    if (p_.has_risen) static_for<C.channels / 2>([&](int i) { out_.values[i] *= p_.factors[half_of(i)]; });
    static_for<C.keys / 16>([&](int slice) { pin(p_.operand[slice]); });
    pin(out_);
  }

  __forceinline__ void start_values(const Values& values) {
    const Descriptor tile(&values);
    begin_mma_group();
    static_for<C.keys / 16>([&](int slice) {
      multiply_values<true>(out_, p_.operand[slice], tile.across_panels(16 * slice, sizeof(values.panels[0])));
    });
    commit_mma_group();
  }

  __forceinline__ void finish_values(auto& ring) {
    static_for<C.keys / 16>([&](int slice) { pin(p_.operand[slice]); });
    pin(out_), ring.release_current();
  }

  float top(int half) const { return p_.tops[half].value; }
  float sum(int half) const { return sum_of_lanes<4>(p_.sums[half]); }

  // Four lanes trade their pairs of 32 channels, so that each has eight neighbours.
  template <class Out>
  __forceinline__ Vector<Out, 8> eight_channels(int half, int index, const auto& normalise) const {
    using Bits = Conditional<sizeof(Out) == 2, u32, u64>;
    Vector<Bits, 4> pairs;
    static_for<4>([&](int i) {
      const float* own = &out_.values[16 * index + 4 * i + 2 * half];
      pairs[i] = __builtin_bit_cast(Bits, narrow<Out>(Pair<float>{normalise(own[0]), normalise(own[1])}));
    });
    return __builtin_bit_cast(Vector<Out, 8>, transposed_in_quad(pairs));
  }

 private:
  const Descriptor queries_;
  Probabilities<F, C.keys, T> p_;
  Accumulator<C.channels> out_{};
};

// The tensor cores keep few bits of an FP8 sum, so each tile's is added to a second one, along with its scales.
template <Flash C, Features F>
class EightBitProducts {
  static_assert(C.keys == kTileKeys);

 public:
  static constexpr bool kAlignsTiles = true;
  using Queries = RoundedQueries<F.head_size>[C.consumers];
  using Keys = RoundedKeys<F.head_size>;
  using Values = RoundedValues<C.channels>;

  __forceinline__ EightBitProducts(const Queries& queries, int group) : queries_(&queries[group]) {
    static_for<2>([&](int half) {
      const Pair<float> both = queries[group].scale_and_shift[first_row() + 8 * half];
      scales_[half] = both[0], shifts_[half] = both[1];
    });
  }

  __forceinline__ void start_logits(const Keys& keys) {
    const Descriptor tile(&keys);
    key_scale_ = keys.scale;
    pin(p_.staged), begin_mma_group();
    static_for<F.head_size / 32>([&](auto slice) {
      multiply_keys<slice != 0>(p_.staged, queries_.in_pieces<F.head_size>(slice), tile.in_pieces<F.head_size>(slice));
    });
    commit_mma_group();
  }

  __forceinline__ void finish_logits(auto& ring) { pin(p_.staged), pin(key_scale_), ring.release_current(); }

  __forceinline__ void stage(const auto& lines, int first_key) {
    p_.stage(lines, first_key, {scales_[0] * key_scale_, scales_[1] * key_scale_}, shifts_), pin(p_.staged);
  }
  bool has_staged() const { return true; }

  __forceinline__ void cast() {
    p_.cast();
    static_for<C.keys / 32>([&](int slice) { pin(p_.operand[slice]); });
  }

  __forceinline__ void start_values(const Values& values) {
    const Descriptor tile(&values);
    value_scale_ = values.scale;
    begin_mma_group();
    static_for<C.keys / 32>(
        [&](auto slice) { multiply_values<slice != 0>(tile_out_, p_.operand[slice], tile.in_pieces<C.keys>(slice)); });
    commit_mma_group();
  }

  __forceinline__ void finish_values(auto& ring) {
    static_for<C.keys / 32>([&](int slice) { pin(p_.operand[slice]); });
    pin(tile_out_), pin(value_scale_), ring.release_current();
    const Pair<float> own = p_.operand_tops;
    if (__any_sync(~0u, tops_[0].is_passed_by(own[0]) || tops_[1].is_passed_by(own[1]))) {
      const Pair<float> factors{tops_[0].raise(own[0]), tops_[1].raise(own[1])};
      static_for<2>([&](int half) { sums_[half] *= factors[half]; });
      static_for<C.channels / 2>([&](int i) { out_[i] *= factors[half_of(i)]; });
    }
    Pair<float> weights;
    static_for<2>([&](int half) {
      const float weight = fast_exp2(own[half] - tops_[half].value - p_.kTopExponent);
      sums_[half] = fmaf(tile_out_.values[C.channels / 2 + 2 * half], weight, sums_[half]);
      weights[half] = weight * value_scale_;
    });
    static_for<C.channels / 2>([&](int i) { out_[i] = fmaf(tile_out_.values[i], weights[half_of(i)], out_[i]); });
    static_for<C.channels / 2>([&](int i) { pin(out_[i]); });
    pin(sums_[0]), pin(sums_[1]), pin(tile_out_);
  }

  float top(int half) const { return tops_[half].value + (F.has_cap || F.has_bias ? 0 : shifts_[half]); }
  float sum(int half) const { return sums_[half]; }

  template <class Out>
  __forceinline__ Vector<Out, 8> eight_channels(int half, int index, const auto& normalise) const {
    Vector<float, 8> run;
    static_for<8>([&](int i) { run[i] = normalise(out_[16 * index + i % 4 * 4 + 2 * half + i / 4]); });
    return narrow<Out>(run);
  }

 private:
  const Descriptor queries_;
  Pair<float> scales_, shifts_;
  float key_scale_, value_scale_;
  Probabilities<F, C.keys, float8_e4m3fn> p_;
  Accumulator<C.channels + 8> tile_out_;

  Top<16> tops_[2];
  Pair<float> sums_{};
  Vector<float, C.channels / 2> out_{};
};

}  // namespace jbs::attention
