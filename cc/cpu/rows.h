// Rows of values, plain or in the packed layout, as the vector kernels read and write them.
#pragma once

#include <cstdint>

#include "common/format/codes.cuh"

namespace jbs::cpu {

enum class Dtype { kBfloat16, kFloat16, kFloat32 };
// In the order of Scale in jax_blockscale/formats.py.
enum class ScaleType { kE8m0, kE4m3, kFloat32 };

constexpr int kSubblock = 16;  // values that share a scale in every format, and a whole number of any level's vectors

inline int BytesOf(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

struct Rows {
  const uint8_t* data;
  int64_t row_bytes;
  Dtype dtype;  // unless there are codes

  Encoding element;  // of no bits, for plain rows
  ScaleType scale_type;
  const void* scales;
  int64_t block, blocks;
  const float* tensor_scales;  // or null
  // As in `dequantize` of jax_blockscale/reference/dequantize.py.
  float limit = from_bits(kInfinityBits);
};

// Which values of `Rows`. `start` is a multiple of `kSubblock`.
struct RowSlice {
  int64_t row, scale_row, start, length;
};

// What a run is divided by, exactly. A run that is not finite gets codes of zero.
struct SubblockScale {
  double divisor;
  float inverse;  // for a power of two, and otherwise zero
  bool is_finite;
};

// With `seeds`, two words, values round stochastically by their `start` in the row.
struct Rounding {
  Encoding element;
  const uint32_t* seeds;
  uint32_t start;
};

// Buffers of floats, and `scratch` of a byte for each, have room for whole runs.
struct RowKernels {
  void (*decode)(const Rows&, RowSlice, float* to, uint8_t* scratch);
  void (*narrow)(const float* values, int64_t length, Dtype, void* to);
  // The bits of each run's largest magnitude, which for a NaN are the highest.
  void (*find_amax)(const float* values, int64_t subblocks, int32_t* amax_bits);
  // It overwrites `values`.
  void (*encode)(float* values, int64_t subblocks, const SubblockScale*, const Rounding&, uint8_t* codes);
};

}  // namespace jbs::cpu
