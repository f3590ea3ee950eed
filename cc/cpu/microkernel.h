// What a matmul's vector kernels are given: some tokens, and a row of a weight's tiles.
//
// A tile's 64 channels by 64 of K lie in 128 lanes: lane 2 c + s has channel c on side s, the first or last 32 of K.
// So a vector's lanes each have a scale of their own, and meet a pair of activations that is broadcast.
// jax_blockscale/array/bit_layouts.py orders the bits.
#pragma once

#include <cstdint>

#include "cc/cpu/rows.h"

namespace jbs::cpu {

constexpr int kTileN = 64, kTileK = 64;
constexpr int kTileLanes = 2 * kTileN, kSideK = kTileK / 2;
constexpr int kPlaneBytes = 4 * kTileLanes;  // a word of each lane
constexpr int kQuartets = kSideK / 4;        // a lane's codes, four to a word once each is a byte
constexpr int kMaxGemvM = 4;                 // so few are not worth decoding a weight into memory for
constexpr int kMaxBlockM = 96;               // the most in one product
constexpr int kAmxTileM = 16;                // that a matrix unit reads at once, whether or not they exist

struct WeightFormat {
  Encoding element;
  ScaleType scale_type;
  int64_t float_scales_per_row, tiles_per_float_scale;

  // That stored E8M0 bytes carry: `decoding_bias` in jax_blockscale/array/exponents.py.
  int scale_bias() const { return element.is_integer ? 127 : 126 + element.min_exponent; }
  int code_bytes() const { return kTileN * kTileK * element.bits / 8; }
  int tile_bytes() const {
    return code_bytes() + kTileN * (scale_type == ScaleType::kE8m0 ? 2 : (scale_type == ScaleType::kE4m3 ? 4 : 0));
  }
};

// One token's activations for one tile, in each form.
enum class PackedForm { kF32, kBf16, kInt8, kDigits };

struct F32Tile {
  static constexpr PackedForm kForm = PackedForm::kF32;
  float values[kSideK][2];
};
struct Bf16Tile {
  static constexpr PackedForm kForm = PackedForm::kBf16;
  uint16_t values[kSideK / 2][2][2];
};
// Half of each side. E2M1 codes meet these as unsigned bytes: twice their values, plus `kCodeOffset`.
struct Int8Half {
  static constexpr int kCodeOffset = 12;

  int8_t codes[kQuartets / 2][2][4];
  int32_t corrections[2];  // for the offset
  float scales[2];
};
struct Int8Tile {
  static constexpr PackedForm kForm = PackedForm::kInt8;
  Int8Half halves[2];  // with the same scales
};
// bfloat16 values as exact sums of integers: each two digits hold the top bits of what those before them have left.
struct DigitTile {
  static constexpr PackedForm kForm = PackedForm::kDigits;
  static constexpr int kMaxDigits = 6;

  int32_t counts[2];  // for each half, at least two
  Int8Half digits[2][kMaxDigits];
};

// The padding keeps tokens from lying a multiple of 4 KiB apart, where a load waits for an unrelated store.
using RowAccumulators = float[kTileLanes + 16];

struct MicrokernelArgs {
  WeightFormat format;
  const uint8_t* tiles;       // from the row's start
  const float* float_scales;  // of its first channel
  int n;                      // that exist
  int64_t first_k_tile, end_k_tile;

  PackedForm form;
  const void* x;  // [tiles, x_stride], from the first token
  int64_t x_stride, m;
  bool is_extreme;

  RowAccumulators* accumulators;  // for each token, added to

  const uint8_t* Tile(int64_t k_tile) const { return tiles + k_tile * format.tile_bytes(); }
  template <class Packed>
  const Packed* X(int64_t k_tile, int64_t row) const {
    return static_cast<const Packed*>(x) + k_tile * x_stride + row;
  }
};

}  // namespace jbs::cpu
