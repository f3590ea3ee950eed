// This file quantizes one scale block, to the very bytes that jax_blockscale/reference/quantize.py gives. The CPU
// kernels share it.
//
// A *run* is the adjacent values that one thread holds: a whole block, or a part of one. `amax` is a block's largest
// magnitude. A *quartet* is a word that holds four codes. To quantize a run, call `choose_scale`, `encode_run` and
// `store_codes`.
#pragma once

#include "common/format/codes.cuh"
#include "common/util/vector.cuh"

namespace jbs {

// A `Rule` says how a block's scale is chosen. The values are in the order of `RULES` in jax_blockscale/formats.py.
enum class Rule { kRceil, kFloor, kEven, kNearest, kMse };

// A divisor divides by a block's scale in two ways: `for_rounding` gives a quotient that is only good for rounding to
// the nearest code, and `operator()` one that can also be computed on. For a power of two they are the same.
struct PowerOfTwoDivisor {
  float inverse;

  float for_rounding(float value) const { return value * inverse; }
  float operator()(float value) const { return value * inverse; }
};

// An `ExactDivisor` divides by `scale * factor`, with the same bits on all hardware. `factor` has at most four
// significant bits.
template <bool kMayOverflow = true>
class ExactDivisor {
 public:
  ExactDivisor(float scale, float factor)
      : boost_(scale < 0x1p-64f ? 0x1p64f : (scale > 0x1p64f ? 0x1p-64f : 1.f)),
        scale_(scale * boost_),
        factor_(factor),
        reciprocal_(fast_reciprocal(scale_ * factor)) {}

  // Returns a point near the quotient on a grid of 16 bits, moved one place toward the exact quotient. Every tie lies
  // on that grid, so rounding this to a few bits rounds the exact quotient.
  float for_rounding(float value) const {
    const float magnitude = fabsf(value) * boost_;
    const float estimate = magnitude * reciprocal_;
    const float near = from_bits((to_bits(kMayOverflow ? fminf(estimate, kLimit) : estimate) + 0x80) & ~0xffu);
    return copysignf(nudge(near, fmaf(-near * factor_, scale_, magnitude)), value);
  }

  // Returns the quotient truncated to 16 bits, with the last bit set if that is not exact.
  float operator()(float value) const {
    const u32 bits = to_bits(fminf(fabsf(for_rounding(value)), kLimit));
    return copysignf(from_bits((bits & ~0xffu) | ((bits & 0xff) != 0)), value);
  }

 private:
  static constexpr float kLimit = 0x1p16f;

  float boost_;  // a power of two that keeps the remainder from underflowing
  float scale_, factor_, reciprocal_;
};

// A `BlockScale` holds a block's scale as it is stored, whether the block is finite, and the divisor for its values.
template <class Stored, class Divisor>
struct BlockScale {
  Stored stored;
  bool is_finite;
  Divisor divide;
};

// Returns the squared error of quantizing a block under the scale of `divide`, which is `size` in the units of the
// result. The masking and the order of the sum are the reference's, so that both choose the same scale.
template <int kCount>
__forceinline__ float squared_error(Encoding e, const Vector<float, kCount>& block, const auto& divide, float size) {
  Vector<float, kCount> squares;
  static_for<kCount>([&](int i) {
    const float scaled = fabsf(divide(block[i])), miss = scaled - nearest_magnitude(e, scaled);
    squares[i] = fabsf(miss) < 0x1p-20f ? 0 : from_bits(to_bits((miss * size) * (miss * size)) & ~1u);
  });
  static_for<5>([&](auto level) {
    constexpr int kHalf = kCount >> (level.value + 1);
    static_for<kHalf>([&](int i) { squares[i] += squares[i + kHalf]; });
  });
  return squares[0];
}

// Returns a block's `BlockScale`. There is an overload for each type of scale, which the first argument selects. Under
// `Rule::kMse`, `run` must be the whole block.
__forceinline__ auto choose_scale(float8_e8m0fnu, Encoding e, Rule rule, float amax, const auto& run, float) {
  const auto divisor = [&](int byte) {
    return PowerOfTwoDivisor{from_bits(e.is_integer && byte == 254 ? 0x400000 : (254 - byte) << 23)};
  };
  // An `amax` whose mantissa is above this limit takes the next power of two.
  const u32 limit = rule == Rule::kFloor  ? 0x7fffff
                    : rule == Rule::kEven ? 0x7fffff - (1 << (22 - e.mantissa_bits))
                                          : e.largest_mantissa;
  const u32 bits = to_bits(amax);
  // No scale is so large that a code under it would overflow float32.
  int byte = larger(smaller(int((bits + 0x7fffff - limit) >> 23), 254) - e.max_exponent, 0);
  // Only the integer format has a scale that tells subnormals apart.
  if (e.is_integer && bits < 0x800000) byte = bits > (0x800000 + limit) / 2;
  if (rule == Rule::kMse && byte > 0) {
    byte -= squared_error(e, run, divisor(byte - 1), 0.5f) < squared_error(e, run, divisor(byte), 1.f);
  }
  const bool is_finite = bits < kInfinityBits;
  return BlockScale<u8, PowerOfTwoDivisor>{u8(is_finite ? byte : 0xff), is_finite, divisor(byte)};
}

__forceinline__ auto choose_scale(float8_e4m3fn, Encoding e, Rule rule, float amax, const auto& run,
                                  float tensor_scale) {
  const auto value = [](int byte) { return widen(float8_e4m3fn{u8(byte)}); };
  const int nearest = larger(saturate_to_e4m3x2(ExactDivisor(tensor_scale, e.largest()).for_rounding(amax), 0), 1);
  int byte = nearest;
  float least = from_bits(kInfinityBits);
  // `Rule::kMse` tries the codes at offsets 0, -1, 1, -2, 2, and then 3 to 7, from the nearest scale.
  for (int attempt = 0; attempt < (rule == Rule::kMse ? 10 : 0); ++attempt) {
    const int offset = attempt > 4 ? attempt - 2 : (attempt % 2 == 0 ? attempt / 2 : -(attempt + 1) / 2);
    const int candidate = larger(smaller(nearest + offset, 0x7e), 1);
    const float error = squared_error(e, run, ExactDivisor(tensor_scale, value(candidate)), value(candidate));
    if (error < least) {
      least = error;
      byte = candidate;
    }
  }
  const bool is_finite = to_bits(amax) < kInfinityBits && to_bits(tensor_scale) - 1 < kInfinityBits - 1;
  return BlockScale<u8, ExactDivisor<>>{
      u8(is_finite ? byte * (amax > 0) : 0x7f), is_finite, {tensor_scale, value(byte)}};
}

// Returns a float32 scale, which is never subnormal, and is one for a block of zeros.
inline float float_scale(float amax, float largest) { return amax > 0 ? fmaxf(amax / largest, 0x1p-126f) : 1.f; }

__forceinline__ auto choose_scale(float32, Encoding e, Rule, float amax, const auto&, float) {
  const float scale = float_scale(amax, e.largest());
  const bool is_finite = to_bits(amax) < kInfinityBits;
  return BlockScale<float, ExactDivisor<false>>{is_finite ? scale : from_bits(kNanBits), is_finite, {scale, 1.f}};
}

// `StoredScale<Scale>` is the type in which such scales lie in memory.
template <class Scale>
using StoredScale = decltype(choose_scale(Scale{}, {}, {}, 0, Vector<float, 1>{}, 0).stored);

template <int kCount>
__forceinline__ float largest_magnitude(const Vector<float, kCount>& run) {
  float amax = 0;
  static_for<kCount>([&](int i) { amax = max_or_nan(amax, fabsf(run[i])); });
  return amax;
}

struct ToNearest {
  float operator()(Encoding, const auto& divide, float value, int) const { return divide.for_rounding(value); }
};

struct Stochastically {
  u32 first_column, first_seed, second_seed;

  float operator()(Encoding e, const auto& divide, float value, int index) const {
    return round_stochastically(e, divide(value), noise_at(first_column + index, first_seed, second_seed));
  }
};

// Returns the codes of a run as quartets. `round` is `ToNearest` or `Stochastically`.
template <int kCount>
__forceinline__ auto encode_run(Encoding e, const auto& scale, const Vector<float, kCount>& run, const auto& round) {
  const auto pair = [&](int i) {
    return encode(e, round(e, scale.divide, run[i], i), round(e, scale.divide, run[i + 1], i + 1));
  };
  Vector<u32, kCount / 4> quartets;
  static_for<kCount / 4>([&](int i) { quartets[i] = pair(4 * i) + (pair(4 * i + 2) << 2 * e.bits); });
  return quartets;
}

// Stores quartets as a stream of bits, in the fewest stores that their size allows. A block that is not finite gets
// codes of zero.
template <int kBits, int kQuartets>
__forceinline__ void store_codes(u8* to, const Vector<u32, kQuartets>& quartets, bool is_finite) {
  constexpr int kBytes = kQuartets * kBits / 2;
  Vector<u32, ceil_div(kBytes, 4)> words{};
  static_for<kQuartets>([&](auto i) {
    constexpr int kWord = i.value * kBits / 8, kShift = i.value * kBits * 4 % 32;
    words[kWord] += quartets[i] << kShift;
    if constexpr (kShift + 4 * kBits > 32) words[kWord + 1] += quartets[i] >> (32 - kShift);
  });
  if (!is_finite) words = {};
  if constexpr (kBytes == 24) {  // either the first 16 bytes or the last 16 are aligned
    const bool is_late = reinterpret_cast<u64>(to) % 16 != 0;
    const auto word = [&](int i) { return is_late ? words[(i + 2) % 6] : words[i]; };
    store_vector(to + 8 * is_late, Vector<u32, 4>{word(0), word(1), word(2), word(3)});
    store_vector(to + 16 * !is_late, Pair<u32>{word(4), word(5)});
  } else if constexpr (kBytes % 4 == 0) {
    store_vector(to, words);
  } else {
    using Unit = Word<Vector<u8, kBytes>>;
    constexpr int kEach = 4 / sizeof(Unit);
    static_for<kBytes / sizeof(Unit)>(
        [&](int i) { reinterpret_cast<Unit*>(to)[i] = words[i / kEach] >> 8 * sizeof(Unit) * (i % kEach); });
  }
}

}  // namespace jbs
