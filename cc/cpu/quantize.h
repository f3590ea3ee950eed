// This header declares quantize and dequantize on the CPU: conversions between plain matrices and the packed layout.
// The format is described by run-time values, so one build serves every format.
#pragma once

#include <cstdint>

#include "cc/cpu/rows.h"

namespace jbs::cpu {

// A `QuantizeProblem` holds the format, shape and buffers of one conversion, in either direction.
struct QuantizeProblem {
  Encoding element;
  ScaleType scale_type;
  int64_t block, block_rows;  // a block's size along a row, and across rows
  Dtype dtype;                // the type of `plain`
  int64_t batch, rows, length;
  bool is_transposed;

  void* plain;                 // [batch, rows, length], or [batch, length, rows] if `is_transposed`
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

  // Returns the number of independent tasks. Each converts a range of one matrix's rows.
  int64_t tasks() const;
  // Quantizes one task's rows. Rounding is stochastic if `seeds`, which is [batch, rows, 2], is not null.
  void Quantize(int64_t task, int rule, const uint32_t* seeds) const;
  void Dequantize(int64_t task, float limit) const;
};

}  // namespace jbs::cpu
