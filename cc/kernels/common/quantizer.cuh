// Quantizes float32 results by each format's default rule, to the very bytes of
// jax_blockscale/reference/quantize.py. A few neighbouring lanes share each block.
#pragma once

#include "common/arrays.cuh"

namespace jbs {

// As Encoding in jax_blockscale/formats.py, from which the generated source fills it in.
struct Encoding {
  int bits, mantissa_bits, min_exponent, max_exponent;
  int largest_mantissa;  // the 23 bits of the largest value's float32
  bool is_integer;

  float largest() const { return from_bits((max_exponent + 127) << 23 | largest_mantissa); }
};

// The codes of two finite or infinite values, the first in the low bits: nearest, ties to even, saturating.
template <Encoding E>
inline u32 encode(float first, float second) {
  if constexpr (E.bits == 8 && !E.is_integer) {
    return E.mantissa_bits == 3 ? saturate_to_e4m3x2(first, second) : saturate_to_e5m2x2(first, second);
  } else {
    const auto code = [](float value) {
      const float magnitude = fminf(fabsf(value), E.largest());
      const u32 binade = larger(to_bits(magnitude) >> 23, E.min_exponent + 127);
      // Adding a power of two whose last place is one step of this binade rounds to whole steps.
      const u32 rounder = (binade + 23 - E.mantissa_bits) << 23;
      const u32 steps = to_bits(magnitude + from_bits(rounder)) - rounder;
      const u32 unsigned_code = steps + ((binade - E.min_exponent - 127) << E.mantissa_bits);
      if (!(to_bits(value) & kSignBit)) return unsigned_code;
      return E.is_integer ? -unsigned_code & 0xff : unsigned_code | 1 << (E.bits - 1);
    };
    return code(first) | code(second) << E.bits;
  }
}

// Divides by `scale * factor` so that rounding the quotient to a few bits rounds the exact one. `factor`
// has at most four significant bits.
class ExactDivisor {
 public:
  ExactDivisor(float scale, float factor)
      : boost_(scale < 0x1p-64f ? 0x1p64f : (scale > 0x1p64f ? 0x1p-64f : 1.f)),
        scale_(scale * boost_),
        factor_(factor),
        reciprocal_(fast_reciprocal(scale_ * factor)) {}

  // Every tie lies on a grid of eight bits. The result is the nearest point of it, moved one place toward
  // the exact quotient.
  float operator()(float value) const {
    const float magnitude = fabsf(value) * boost_;
    const u32 nearest = (to_bits(fminf(magnitude * reciprocal_, 0x1p16f)) + 0x8000) & 0xffff0000;
    const float remainder = fmaf(-from_bits(nearest) * factor_, scale_, magnitude);
    return from_bits((nearest + (remainder > 0) - (remainder < 0)) | (to_bits(value) & kSignBit));
  }

 private:
  float boost_;  // keeps the remainder from underflowing
  float scale_, factor_, reciprocal_;
};

// A block's scale as it is stored, whether the block is finite, and what divides its values by the scale.
template <class Stored, class Divide>
struct Scaling {
  Stored stored;
  bool is_finite;
  Divide divide;
};

// The least power of two that avoids clipping.
template <Encoding E>
struct E8m0Scale {
  using Stored = u8;

  auto choose(float amax, Site) const {
    const u32 bits = to_bits(amax);
    int byte = larger(int((bits + 0x7fffff - E.largest_mantissa) >> 23) - E.max_exponent, 0);
    // Only the integer format reaches the largest scale, or has one that tells subnormals apart.
    if (E.is_integer) byte = bits < 0x800000 ? bits > (0x800000 + E.largest_mantissa) / 2 : smaller(byte, 254);
    const float inverse = from_bits(E.is_integer && byte == 254 ? 0x400000 : (254 - byte) << 23);
    const auto divide = [=](float value) { return value * inverse; };
    const bool is_finite = bits < kInfinityBits;
    return Scaling<Stored, decltype(divide)>{u8(is_finite ? byte : 0xff), is_finite, divide};
  }
};

template <Encoding E, class TensorScale>
struct E4m3Scale {
  using Stored = u8;

  TensorScale tensor_scale;

  auto choose(float amax, Site site) const {
    // A lane past the edge still has a share in its row's last block.
    if (site.room != Site::kOutside) site.room = Site::kNoEdge;
    const float row_scale = tensor_scale.template load<1>(site)[0];
    const u8 byte = larger(saturate_to_e4m3x2(ExactDivisor(row_scale, E.largest())(amax), 0), 1);
    const bool is_finite = to_bits(amax) < kInfinityBits && to_bits(row_scale) - 1 < kInfinityBits - 1;
    return Scaling<Stored, ExactDivisor>{
        u8(is_finite ? byte * (amax > 0) : 0x7f), is_finite, {row_scale, widen(float8_e4m3fn{byte})}};
  }
};

template <Encoding E>
struct Float32Scale {
  using Stored = float;

  auto choose(float amax, Site) const {
    const float scale = amax > 0 ? fmaxf(amax / E.largest(), 0x1p-126f) : 1.f;
    const bool is_finite = to_bits(amax) < kInfinityBits;
    return Scaling<Stored, ExactDivisor>{is_finite ? scale : from_bits(kNanBits), is_finite, {scale, 1.f}};
  }
};

// An array in the packed layout. `Blocks` views its scales: one element of it spans a block's channels.
template <Encoding E, int kBlock_, class Scale, class Blocks>
struct QuantizedOutput {
  static constexpr int kBlock = kBlock_, kSpan = Blocks::kSpan / kBlock;

  u8* data;
  typename Scale::Stored* scales;
  Blocks blocks;
  Scale scale;

  // The whole warp must call it, with each block in neighbouring lanes.
  template <int kCount>
  void store(Site site, Vector<float, kCount> results) const {
    float amax = 0;
    static_for<kCount>([&](int i) {
      if (i * kSpan >= site.room) results[i] = 0;
      amax = max_or_nan(amax, fabsf(results[i]));
    });
    const auto scaling = scale.choose(max_of_lanes<kBlock / kCount>(amax), site);

    const auto pair = [&](int i) { return encode<E>(scaling.divide(results[i]), scaling.divide(results[i + 1])); };
    u64 codes = 0;
    static_for<kCount / 4>([&](int i) { codes |= u64(pair(4 * i) | pair(4 * i + 2) << 2 * E.bits) << 4 * i * E.bits; });
    if (!scaling.is_finite) codes = 0;

    // A short last block is written whole.
    const int into_block = u32(site.channel) % Blocks::kSpan;
    if (site.room + into_block <= 0) return;
    const u64 block = blocks.offset(site);
    store_low_bytes<kCount * E.bits / 8>(data + block * (kBlock * E.bits / 8) + into_block / kSpan * E.bits / 8, codes);
    if (into_block == 0) scales[block] = scaling.stored;
  }

  template <int kBytes>
  static void store_low_bytes(u8* to, u64 bytes) {
    if constexpr (kBytes == 8) {
      *reinterpret_cast<u64*>(to) = bytes;
    } else {
      using Piece = Word<Vector<u8, kBytes>>;
      static_for<kBytes / sizeof(Piece)>(
          [&](int i) { reinterpret_cast<Piece*>(to)[i] = bytes >> 8 * sizeof(Piece) * i; });
    }
  }
};

}  // namespace jbs
