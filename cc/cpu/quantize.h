// Between plain matrices and packed ones of any format, whose description arrives as numbers.
#pragma once

#include <cstdint>

#include "cc/cpu/rows.h"

namespace jbs::cpu {

struct QuantizeProblem {
  Encoding element;
  ScaleType scale_type;
  int64_t block, block_rows;
  Dtype dtype;
  int64_t batch, rows, length;
  bool is_transposed;

  void* plain;                 // [batch, rows, length], or [batch, length, rows]
  uint8_t* data;               // [batch, rows, row_bytes()]
  void* scales;                // [batch, scale_rows(), blocks()]
  const float* tensor_scales;  // [batch, rows], for E4M3 scales

  int64_t blocks() const { return (length + block - 1) / block; }
  int64_t scale_rows() const { return (rows + block_rows - 1) / block_rows; }
  int64_t row_bytes() const { return blocks() * block * element.bits / 8; }
  Rows packed_rows() const {
    return {data,    row_bytes(), dtype,
            element, scale_type,  scales,
            block,   blocks(),    scale_type == ScaleType::kE4m3 ? tensor_scales : nullptr};
  }

  // Each takes a band of rows.
  int64_t tasks() const;
  // With `seeds`, which are [batch, rows, 2], it rounds stochastically.
  void Quantize(int64_t task, int rule, const uint32_t* seeds) const;
  void Dequantize(int64_t task, float limit) const;
};

}  // namespace jbs::cpu
