// This header describes rows of values, plain or quantized in the packed layout, and the vector kernels that convert
// them to and from float32. Quantize, dequantize and attention all use those kernels.
#pragma once

#include <cstdint>

#include "common/format/codes.cuh"

namespace jbs::cpu {

enum class Dtype { kBfloat16, kFloat16, kFloat32 };
// The enumerators follow the order of `Scale` in jax_blockscale/formats.py, whose number the FFI passes.
enum class ScaleType { kE8m0, kE4m3, kFloat32, kFloat16, kBfloat16 };

// A subblock is 16 consecutive values of a row. They share one scale in every format, and fill a whole number of
// vectors on every ISA.
constexpr int kSubblock = 16;

inline int BytesOf(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

// `Rows` describes a row-major array to decode.
struct Rows {
  const uint8_t* data;
  int64_t row_bytes;
  Dtype dtype;  // the type of plain rows; quantized rows ignore it

  Encoding element;  // the codes' encoding, with `bits == 0` for plain rows
  ScaleType scale_type;
  const void* scales;
  int64_t block, blocks;       // values per block, and blocks per row
  const float* tensor_scales;  // one for each row, or null
  // Values that quantizing may have rounded up past `limit` saturate there, as in `dequantize` of
  // jax_blockscale/reference/dequantize.py.
  float limit = from_bits(kInfinityBits);
};

// A `RowSlice` selects `length` values of one row, from column `start`, which must be a multiple of `kSubblock`.
// `scale_row` differs from `row` when a block spans several rows.
struct RowSlice {
  int64_t row, scale_row, start, length;
};

// A `SubblockScale` is what a subblock's values are divided by, exactly, before they are rounded to codes.
struct SubblockScale {
  double divisor;  // the scale, used if `inverse` is zero
  float inverse;   // the reciprocal of a power-of-two scale, or zero
  bool is_finite;  // false gives every value of the subblock the code zero
};

// A `Rounding` says how scaled values become codes: to nearest, or stochastically if it has seeds.
struct Rounding {
  Encoding element;
  const uint32_t* seeds;  // the row's two seeds, or null
  uint32_t start;         // the first value's column; the noise depends on the column
};

// `RowKernels` is one ISA's table of row conversions. Every float buffer must have room for whole subblocks, and
// `scratch` for one byte per float.
struct RowKernels {
  // Decodes a slice of a row to float32.
  void (*decode)(const Rows&, RowSlice, float* to, uint8_t* scratch);
  // Rounds float32 values to a plain type.
  void (*narrow)(const float* values, int64_t length, Dtype, void* to);
  // Writes the bits of each subblock's largest magnitude (amax). Compared as integers, a NaN's bits are the largest.
  void (*find_amax)(const float* values, int64_t subblocks, int32_t* amax_bits);
  // Scales, rounds and packs `values`, which it overwrites.
  void (*encode)(float* values, int64_t subblocks, const SubblockScale*, const Rounding&, uint8_t* codes);
};

}  // namespace jbs::cpu
