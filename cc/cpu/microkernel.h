// What a matmul's vector kernels are given: some tokens, and a row of a weight's tiles.
//
// A tile's 64 channels by 64 of K lie in 128 lanes: lane 2 c + s has channel c on side s, the first or last 32 of K.
// So a vector's lanes each have a scale of their own, and meet a pair of activations that is broadcast.
// jax_blockscale/array/bit_layouts.py orders the bits.
#pragma once

#include <cstdint>

#include "cc/cpu/rows.h"

namespace jbs::cpu {

constexpr int kTileChannels = 64, kTileDepth = 64;
constexpr int kTileLanes = 2 * kTileChannels, kSideDepth = kTileDepth / 2;
constexpr int kPieceBytes = 4 * kTileLanes;  // a word of each lane
constexpr int kQuartets = kSideDepth / 4;    // a lane's codes, four to a word once each is a byte
constexpr int kDirectTokens = 4;             // so few are not worth decoding a weight into memory for
constexpr int kTaskTokens = 96;              // the most in one product
constexpr int kMatrixTokens = 16;            // that a matrix unit reads at once, whether or not they exist

struct WeightFormat {
  Encoding element;
  ScaleType scale_type;
  int64_t float_scales_per_row, tiles_per_float_scale;

  // That stored E8M0 bytes carry: `decoding_bias` in jax_blockscale/array/exponents.py.
  int scale_bias() const { return element.is_integer ? 127 : 126 + element.min_exponent; }
  int code_bytes() const { return kTileChannels * kTileDepth * element.bits / 8; }
  int tile_bytes() const {
    return code_bytes() +
           kTileChannels * (scale_type == ScaleType::kE8m0 ? 2 : (scale_type == ScaleType::kE4m3 ? 4 : 0));
  }
};

// One token's activations for one tile, in each form.
enum class Form { kFloats, kBfloat16, kIntegers, kDigits };

struct FloatTile {
  static constexpr Form kForm = Form::kFloats;
  float values[kSideDepth][2];
};
struct Bfloat16Tile {
  static constexpr Form kForm = Form::kBfloat16;
  uint16_t values[kSideDepth / 2][2][2];
};
// Half of each side. E2M1 codes meet these as unsigned bytes: twice their values, plus `kCodeOffset`.
struct IntegerHalf {
  static constexpr int kCodeOffset = 12;

  int8_t codes[kQuartets / 2][2][4];
  int32_t corrections[2];  // for the offset
  float scales[2];
};
struct IntegerTile {
  static constexpr Form kForm = Form::kIntegers;
  IntegerHalf halves[2];  // with the same scales
};
// bfloat16 values as exact sums of integers: each two digits hold the top bits of what those before them have left.
struct DigitTile {
  static constexpr Form kForm = Form::kDigits;
  static constexpr int kMostDigits = 6;

  int32_t counts[2];  // for each half, at least two
  IntegerHalf digits[2][kMostDigits];
};

// The padding keeps tokens from lying a multiple of 4 KiB apart, where a load waits for an unrelated store.
using TokenSums = float[kTileLanes + 16];

struct StripProduct {
  WeightFormat format;
  const uint8_t* tiles;       // from the row's start
  const float* float_scales;  // of its first channel
  int channels;               // that exist
  int64_t first_tile, end_tile;

  Form form;
  const void* x;  // [tiles, x_stride], from the first token
  int64_t x_stride, tokens;
  bool is_extreme;

  TokenSums* sums;  // for each token, added to

  const uint8_t* Tile(int64_t index) const { return tiles + index * format.tile_bytes(); }
  template <class Packed>
  const Packed* X(int64_t tile, int64_t token) const {
    return static_cast<const Packed*>(x) + tile * x_stride + token;
  }
};

}  // namespace jbs::cpu
