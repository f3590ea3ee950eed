// This header defines what the CPU matmul's microkernels are given: some packed rows of x, and the tiles that hold 64
// columns of a prepared weight.
//
// A weight tile is 64 columns (N) by 64 of K. jax_blockscale/array/bit_layouts.py orders its bits. These terms describe
// it:
//
// - A side is the first or last 32 of a tile's K, which is one MX block or one integer group of 32.
// - A half is the first or last 16 of a side, which is one NVFP4 block.
// - A lane is one column on one side: lane 2 c + s holds column c on side s. A SIMD vector takes consecutive lanes.
// - A quartet is four consecutive codes of a lane. They fill a 32-bit word once each is widened to a byte.
// - A plane is one 32-bit word from each of the 128 lanes. A tile is its planes, then its scales, and then any
//   zero points.
//
// So each lane of a vector has its own scale, and the activations are broadcast in pairs, one for each side.
#pragma once

#include <cstdint>

#include "cc/cpu/rows.h"

namespace jbs::cpu {

constexpr int kTileN = 64, kTileK = 64;
constexpr int kTileLanes = 2 * kTileN, kSideK = kTileK / 2;
constexpr int kPlaneBytes = 4 * kTileLanes;
constexpr int kQuartets = kSideK / 4;  // quartets per lane
constexpr int kMaxGemvM = 4;           // up to this M, decoding the weight into memory costs more than it saves
constexpr int kMaxBlockM = 96;         // the most rows of x in one call of a microkernel
constexpr int kAmxTileM = 16;          // the rows of x that AMX loads at once, whether or not they exist

constexpr int kE2m1Offset = 12, kInt4Offset = 8, kUint4Offset = 15;  // see `WeightFormat::code_offset`

struct WeightFormat {
  Encoding element;
  ScaleType scale_type;
  int64_t float_scales_per_row, tiles_per_float_scale;
  // These two describe an integer format. A column has one scale on each side of a tile, or one for both.
  bool sides_share_scale = false, has_zero_points = false;

  // Returns whether this is one of the integer formats: whole numbers under 16-bit scales. mxint8 is not.
  bool is_integer() const { return scale_type == ScaleType::kFloat16 || scale_type == ScaleType::kBfloat16; }
  bool halves_share_scale() const { return scale_type != ScaleType::kE4m3; }
  // Returns whether the int8 kernels take this format.
  bool has_int8_kernel() const { return element.bits == 4 && scale_type != ScaleType::kFloat32; }
  // The int8 kernels decode a code to the unsigned byte `value / code_unit() + code_offset()`, because x86's
  // dot-product instructions need one unsigned operand.
  int code_offset() const { return is_integer() ? (has_zero_points ? kUint4Offset : kInt4Offset) : kE2m1Offset; }
  float code_unit() const { return is_integer() ? 1 : 0.5f; }

  // Returns the bias that a prepared weight's E8M0 bytes carry: `decoding_bias` in jax_blockscale/array/exponents.py.
  int scale_bias() const { return element.is_integer ? 127 : 126 + element.min_exponent; }
  int code_bytes() const { return kTileN * kTileK * element.bits / 8; }
  int scale_bytes() const {
    if (is_integer()) return 2 * (kTileLanes >> sides_share_scale);
    return kTileLanes * (scale_type == ScaleType::kE8m0 ? 1 : (scale_type == ScaleType::kE4m3 ? 2 : 0));
  }
  int tile_bytes() const { return code_bytes() + scale_bytes() + (has_zero_points ? scale_bytes() / 4 : 0); }
};

// packing.cc packs x in one of these forms. Each has a struct below, which holds one row's 64 values for one K tile.
enum class PackedForm { kF32, kBf16, kInt8, kDigits };

struct F32Tile {
  static constexpr PackedForm kForm = PackedForm::kF32;
  float values[kSideK][2];  // [k][side]
};
struct Bf16Tile {
  static constexpr PackedForm kForm = PackedForm::kBf16;
  uint16_t values[kSideK / 2][2][2];  // [k / 2][side][k % 2]
};
// An `Int8Half` holds one half of both sides as signed bytes.
struct Int8Half {
  int8_t codes[kQuartets / 2][2][4];  // [quartet][side][k % 4]
  int32_t corrections[2];             // for each side, the term that cancels the weight's `code_offset`
  float scales[2];                    // one for each side
};
struct Int8Tile {
  static constexpr PackedForm kForm = PackedForm::kInt8;
  // Both halves have the same scales. If they do in the weight too, the first has the corrections of both.
  Int8Half halves[2];
};
// A `DigitTile` holds bfloat16 values exactly, as sums of scaled signed bytes (digits), so that the int8 kernels can
// multiply them. Each pair of digits holds the top 16 bits of what the earlier pairs left over.
struct DigitTile {
  static constexpr PackedForm kForm = PackedForm::kDigits;
  static constexpr int kMaxDigits = 6;

  int32_t counts[2];  // the digits that each half uses, at least two
  Int8Half digits[2][kMaxDigits];
};

// `RowAccumulators` has one accumulator for each lane. The padding keeps rows from being a multiple of 4 KiB apart,
// where a load would wait for an unrelated store (4K aliasing).
using RowAccumulators = float[kTileLanes + 16];

// `MicrokernelArgs` describes one block of the matmul: `m` rows of x by `n` columns of the weight, over a range of K
// tiles.
struct MicrokernelArgs {
  WeightFormat format;
  const uint8_t* tiles;  // these columns' tiles, from K tile 0
  int64_t tile_bytes;
  const float* float_scales;  // the float32 scales, from the first of these columns
  int n;                      // the columns that exist, at most `kTileN`
  int64_t first_k_tile, end_k_tile;

  PackedForm form;
  const void* x;  // [k_tiles, x_stride] of the form's struct, from the block's first row
  int64_t x_stride, m;
  bool is_extreme;  // whether any row has `RowInfo::is_extreme`

  RowAccumulators* accumulators;  // [m]; the caller zeroes them

  const uint8_t* Tile(int64_t k_tile) const { return tiles + k_tile * tile_bytes; }
  template <class Packed>
  const Packed* X(int64_t k_tile, int64_t row) const {
    return static_cast<const Packed*>(x) + k_tile * x_stride + row;
  }
};

}  // namespace jbs::cpu
