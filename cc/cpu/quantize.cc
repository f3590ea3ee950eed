// This file implements quantize and dequantize on the CPU. Scales are chosen by the GPU's own scalar code, in
// common/format/blocks.cuh, so both give the same bytes. The active ISA's `RowKernels` convert the elements.
#include "cc/cpu/quantize.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "cc/cpu/isa.h"
#include "common/format/blocks.cuh"

namespace jbs::cpu {
namespace {

// With this many rows, a task on a transposed matrix uses all of each cache line that it touches. A task takes more
// rows only to hold a taller block.
constexpr int64_t kTaskRows = 32, kMaxTaskRows = 128;
// A chunk is the columns that a task converts at a time. It holds whole blocks, unless the whole row is one block.
constexpr int64_t kChunk = 256, kChunkSubblocks = kChunk / kSubblock;

int64_t TaskRows(const QuantizeProblem& problem) { return std::max(kTaskRows, problem.block_rows); }
int64_t TasksPerMatrix(const QuantizeProblem& problem) {
  return (problem.rows + TaskRows(problem) - 1) / TaskRows(problem);
}

template <class T>
void Transpose(const void* from, int64_t from_stride, void* to, int64_t to_stride, int64_t rows, int64_t length) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < length; ++i) {
      static_cast<T*>(to)[i * to_stride + row] = static_cast<const T*>(from)[row * from_stride + i];
    }
  }
}

// A `RowTask` converts a range of one matrix's rows, a chunk at a time.
class RowTask {
 public:
  RowTask(const QuantizeProblem& problem, int64_t task)
      : problem_(problem),
        kernels_(ActiveIsa().rows),
        matrix_(task / TasksPerMatrix(problem)),
        first_row_(task % TasksPerMatrix(problem) * TaskRows(problem)),
        rows_(std::min(TaskRows(problem), problem.rows - first_row_)),
        values_(rows_ * kChunk),
        transposed_(problem.is_transposed ? rows_ * kChunk : 0) {}

  template <class Scale>
  void Quantize(Rule rule, const uint32_t* seeds) {
    // A block that is longer than a chunk is a whole row, and needs a first pass to find its amax.
    int32_t row_amax_bits[kMaxTaskRows] = {};
    for (int64_t start = 0; problem_.block > kChunk && start < problem_.length; start += kChunk) {
      Load(start);
      for (int64_t row = 0; row < rows_; ++row) {
        row_amax_bits[row] = std::max(row_amax_bits[row], AmaxBits(row, 1, 0, kChunkSubblocks));
      }
    }

    const int64_t capacity = problem_.blocks() * problem_.block,
                  block_subblocks = std::min(kChunkSubblocks, (problem_.block + kSubblock - 1) / kSubblock);
    for (int64_t start = 0; start < capacity; start += kChunk) {
      Load(start);
      const int64_t length = std::min(kChunk, capacity - start), subblocks = (length + kSubblock - 1) / kSubblock;
      for (int64_t row = 0; row < rows_; ++row) {
        // Choose the scales at the first row of each block. The block's other rows reuse `scales_`.
        auto* stored = static_cast<StoredScale<Scale>*>(problem_.scales) + ScaleRow(row) * problem_.blocks() +
                       start / problem_.block;
        const bool starts_blocks = row % problem_.block_rows == 0;
        for (int64_t subblock = 0; starts_blocks && subblock < subblocks; subblock += block_subblocks) {
          const int32_t amax_bits = std::max(
              row_amax_bits[row], AmaxBits(row, std::min(problem_.block_rows, rows_ - row), subblock, block_subblocks));
          std::fill_n(
              scales_ + subblock, block_subblocks,
              Choose<Scale>(rule, from_bits(amax_bits), row, &values_[row * kChunk + subblock * kSubblock], stored++));
        }

        // Encode the row. The encoder writes whole subblocks, so it fills a buffer and the valid bytes are copied out.
        uint8_t codes[kChunk];
        const Rounding rounding{problem_.element, seeds ? seeds + 2 * Row(row) : nullptr, uint32_t(start)};
        kernels_.encode(&values_[row * kChunk], subblocks, scales_, rounding, codes);
        std::memcpy(problem_.data + Row(row) * problem_.row_bytes() + start * problem_.element.bits / 8, codes,
                    length * problem_.element.bits / 8);
      }
    }
  }

  void Dequantize(float limit) {
    Rows packed = problem_.packed_rows();
    packed.limit = limit;
    for (int64_t start = 0; start < problem_.length; start += kChunk) {
      const int64_t length = std::min(kChunk, problem_.length - start);
      for (int64_t row = 0; row < rows_; ++row) {
        uint8_t scratch[kChunk];
        kernels_.decode(packed, {Row(row), ScaleRow(row), start, length}, values_.data(), scratch);
        kernels_.narrow(values_.data(), length, problem_.dtype, ContiguousRow(row, start));
      }
      if (problem_.is_transposed) {
        TransposePlain(transposed_.data(), kChunk, Plain(0, start), problem_.rows, rows_, length);
      }
    }
  }

 private:
  int64_t Row(int64_t row) const { return matrix_ * problem_.rows + first_row_ + row; }
  int64_t ScaleRow(int64_t row) const {
    return matrix_ * problem_.scale_rows() + (first_row_ + row) / problem_.block_rows;
  }

  uint8_t* Plain(int64_t row, int64_t column) const {
    const int64_t at = problem_.is_transposed ? (matrix_ * problem_.length + column) * problem_.rows + first_row_ + row
                                              : Row(row) * problem_.length + column;
    return static_cast<uint8_t*>(problem_.plain) + at * BytesOf(problem_.dtype);
  }
  // Returns where a row's plain values for this chunk are contiguous: in the array itself, or in `transposed_`.
  uint8_t* ContiguousRow(int64_t row, int64_t start) {
    return problem_.is_transposed
               ? reinterpret_cast<uint8_t*>(transposed_.data()) + row * kChunk * BytesOf(problem_.dtype)
               : Plain(row, start);
  }
  void TransposePlain(auto... arguments) const {
    BytesOf(problem_.dtype) == 2 ? Transpose<u16>(arguments...) : Transpose<u32>(arguments...);
  }

  // Loads the chunk at column `start` into `values_`, padded with zeros, and each subblock's amax into `amax_bits_`.
  void Load(int64_t start) {
    const int64_t length = std::min(kChunk, problem_.length - start);
    if (problem_.is_transposed) {
      TransposePlain(Plain(0, start), problem_.rows, transposed_.data(), kChunk, length, rows_);
    }
    for (int64_t row = 0; row < rows_; ++row) {
      float* values = &values_[row * kChunk];
      kernels_.decode({ContiguousRow(row, start), 0, problem_.dtype, {}, {}, nullptr, 0, 0, nullptr}, {0, 0, 0, length},
                      values, nullptr);
      std::fill(values + length, values + kChunk, 0.f);
      kernels_.find_amax(values, kChunkSubblocks, amax_bits_[row]);
    }
  }

  int32_t AmaxBits(int64_t first_row, int64_t rows, int64_t first_subblock, int64_t subblocks) const {
    int32_t amax_bits = 0;
    for (int64_t row = first_row; row < first_row + rows; ++row) {
      for (int64_t subblock = first_subblock; subblock < first_subblock + subblocks; ++subblock) {
        amax_bits = std::max(amax_bits, amax_bits_[row][subblock]);
      }
    }
    return amax_bits;
  }

  // Chooses one block's scale, writes it to `stored`, and returns it in the form that the encoder takes.
  template <class Scale>
  SubblockScale Choose(Rule rule, float amax, int64_t row, const float* values, StoredScale<Scale>* stored) const {
    constexpr bool kIsE4m3 = kSame<Scale, float8_e4m3fn>;
    Vector<float, kIsE4m3 ? 16 : 32> block;
    if (rule == Rule::kMse) std::memcpy(&block, values, sizeof block);
    const float tensor_scale = kIsE4m3 ? problem_.tensor_scales[Row(row)] : 1;
    const auto scale = choose_scale(Scale{}, problem_.element, rule, amax, block, tensor_scale);
    *stored = scale.stored;
    if constexpr (kSame<Scale, float8_e8m0fnu>) {
      return {0, scale.divide.inverse, scale.is_finite};
    } else if constexpr (kIsE4m3) {
      return {double(widen(float8_e4m3fn{std::max<u8>(scale.stored, 1)})) * tensor_scale, 0, scale.is_finite};
    } else {
      return {scale.stored, 0, scale.is_finite};
    }
  }

  const QuantizeProblem problem_;
  const RowKernels& kernels_;
  const int64_t matrix_, first_row_, rows_;
  std::vector<float> values_, transposed_;
  int32_t amax_bits_[kMaxTaskRows][kChunkSubblocks];
  SubblockScale scales_[kChunkSubblocks];  // the scales of the blocks that the current row is in
};

}  // namespace

int64_t QuantizeProblem::tasks() const { return batch * TasksPerMatrix(*this); }

void QuantizeProblem::Quantize(int64_t task, int rule, const uint32_t* seeds) const {
  const KeepingSubnormals scope;
  RowTask row_task(*this, task);
  if (scale_type == ScaleType::kE8m0) row_task.Quantize<float8_e8m0fnu>(Rule(rule), seeds);
  if (scale_type == ScaleType::kE4m3) row_task.Quantize<float8_e4m3fn>(Rule(rule), seeds);
  if (scale_type == ScaleType::kFloat32) row_task.Quantize<float32>(Rule(rule), seeds);
}

void QuantizeProblem::Dequantize(int64_t task, float limit) const {
  const KeepingSubnormals scope;
  RowTask(*this, task).Dequantize(limit);
}

}  // namespace jbs::cpu
