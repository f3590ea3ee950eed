#include "cc/cpu/quantize.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "cc/cpu/isa.h"
#include "common/format/blocks.cuh"

namespace jbs::cpu {
namespace {

// Of a transposed matrix, a band then uses all of each cache line that it touches.
constexpr int64_t kBandRows = 32, kMostBandRows = 128;
constexpr int64_t kChunk = 256, kChunkRuns = kChunk / kRun;  // columns at a time: whole blocks, unless one is the row

int64_t BandRows(const Conversion& c) { return std::max(kBandRows, c.block_rows); }
int64_t Bands(const Conversion& c) { return (c.rows + BandRows(c) - 1) / BandRows(c); }

template <class T>
void Transpose(const void* from, int64_t from_stride, void* to, int64_t to_stride, int64_t lines, int64_t length) {
  for (int64_t line = 0; line < lines; ++line) {
    for (int64_t i = 0; i < length; ++i)
      static_cast<T*>(to)[i * to_stride + line] = static_cast<const T*>(from)[line * from_stride + i];
  }
}

class Band {
 public:
  Band(const Conversion& c, int64_t task)
      : c_(c),
        kernels_(ActiveLevel().rows),
        matrix_(task / Bands(c)),
        first_row_(task % Bands(c) * BandRows(c)),
        rows_(std::min(BandRows(c), c.rows - first_row_)),
        values_(rows_ * kChunk),
        turned_(c.is_transposed ? rows_ * kChunk : 0) {}

  template <class Scale>
  void Quantize(Rule rule, const uint32_t* seeds) {
    int32_t row_tops[kMostBandRows] = {};
    for (int64_t start = 0; c_.block > kChunk && start < c_.length; start += kChunk) {
      Load(start);
      for (int64_t row = 0; row < rows_; ++row) row_tops[row] = std::max(row_tops[row], Top(row, 1, 0, kChunkRuns));
    }

    const int64_t capacity = c_.blocks() * c_.block, block_runs = std::min(kChunkRuns, (c_.block + kRun - 1) / kRun);
    for (int64_t start = 0; start < capacity; start += kChunk) {
      Load(start);
      const int64_t length = std::min(kChunk, capacity - start), runs = (length + kRun - 1) / kRun;
      for (int64_t row = 0; row < rows_; ++row) {
        auto* stored = static_cast<StoredScale<Scale>*>(c_.scales) + ScaleRow(row) * c_.blocks() + start / c_.block;
        const bool starts_blocks = row % c_.block_rows == 0;
        for (int64_t run = 0; starts_blocks && run < runs; run += block_runs) {
          const int32_t top = std::max(row_tops[row], Top(row, std::min(c_.block_rows, rows_ - row), run, block_runs));
          std::fill_n(scales_ + run, block_runs,
                      Choose<Scale>(rule, from_bits(top), row, &values_[row * kChunk + run * kRun], stored++));
        }
        uint8_t codes[kChunk];
        const Rounding rounding{c_.element, seeds ? seeds + 2 * Row(row) : nullptr, uint32_t(start)};
        kernels_.encode(&values_[row * kChunk], runs, scales_, rounding, codes);
        std::memcpy(c_.data + Row(row) * c_.row_bytes() + start * c_.element.bits / 8, codes,
                    length * c_.element.bits / 8);
      }
    }
  }

  void Dequantize(float limit) {
    Rows packed = c_.packed_rows();
    packed.limit = limit;
    for (int64_t start = 0; start < c_.length; start += kChunk) {
      const int64_t length = std::min(kChunk, c_.length - start);
      for (int64_t row = 0; row < rows_; ++row) {
        uint8_t scratch[kChunk];
        kernels_.decode(packed, {Row(row), ScaleRow(row), start, length}, values_.data(), scratch);
        kernels_.narrow(values_.data(), length, c_.dtype, Line(row, start));
      }
      if (c_.is_transposed) Turn(turned_.data(), kChunk, Plain(0, start), c_.rows, rows_, length);
    }
  }

 private:
  int64_t Row(int64_t row) const { return matrix_ * c_.rows + first_row_ + row; }
  int64_t ScaleRow(int64_t row) const { return matrix_ * c_.scale_rows() + (first_row_ + row) / c_.block_rows; }

  uint8_t* Plain(int64_t row, int64_t column) const {
    const int64_t at =
        c_.is_transposed ? (matrix_ * c_.length + column) * c_.rows + first_row_ + row : Row(row) * c_.length + column;
    return static_cast<uint8_t*>(c_.plain) + at * BytesOf(c_.dtype);
  }
  // Where a row's plain values for this chunk lie side by side.
  uint8_t* Line(int64_t row, int64_t start) {
    return c_.is_transposed ? reinterpret_cast<uint8_t*>(turned_.data()) + row * kChunk * BytesOf(c_.dtype)
                            : Plain(row, start);
  }
  void Turn(auto... arguments) const {
    BytesOf(c_.dtype) == 2 ? Transpose<u16>(arguments...) : Transpose<u32>(arguments...);
  }

  // A chunk's values, with zeros past the end, and the tops of their runs.
  void Load(int64_t start) {
    const int64_t length = std::min(kChunk, c_.length - start);
    if (c_.is_transposed) Turn(Plain(0, start), c_.rows, turned_.data(), kChunk, length, rows_);
    for (int64_t row = 0; row < rows_; ++row) {
      float* values = &values_[row * kChunk];
      kernels_.decode({Line(row, start), 0, c_.dtype, {}, {}, nullptr, 0, 0, nullptr}, {0, 0, 0, length}, values,
                      nullptr);
      std::fill(values + length, values + kChunk, 0.f);
      kernels_.find_tops(values, kChunkRuns, tops_[row]);
    }
  }

  int32_t Top(int64_t first_row, int64_t rows, int64_t first_run, int64_t runs) const {
    int32_t top = 0;
    for (int64_t row = first_row; row < first_row + rows; ++row) {
      for (int64_t run = first_run; run < first_run + runs; ++run) top = std::max(top, tops_[row][run]);
    }
    return top;
  }

  template <class Scale>
  RunScale Choose(Rule rule, float amax, int64_t row, const float* values, StoredScale<Scale>* stored) const {
    constexpr bool kIsE4m3 = kSame<Scale, float8_e4m3fn>;
    Vector<float, kIsE4m3 ? 16 : 32> block;
    if (rule == Rule::kMse) std::memcpy(&block, values, sizeof block);
    const float tensor_scale = kIsE4m3 ? c_.tensor_scales[Row(row)] : 1;
    const auto scale = choose_scale(Scale{}, c_.element, rule, amax, block, tensor_scale);
    *stored = scale.stored;
    if constexpr (kSame<Scale, float8_e8m0fnu>) {
      return {0, scale.divide.inverse, scale.is_finite};
    } else if constexpr (kIsE4m3) {
      return {double(widen(float8_e4m3fn{std::max<u8>(scale.stored, 1)})) * tensor_scale, 0, scale.is_finite};
    } else {
      return {scale.stored, 0, scale.is_finite};
    }
  }

  const Conversion c_;
  const RowKernels& kernels_;
  const int64_t matrix_, first_row_, rows_;
  std::vector<float> values_, turned_;
  int32_t tops_[kMostBandRows][kChunkRuns];
  RunScale scales_[kChunkRuns];  // of the blocks that the current row is in
};

}  // namespace

int64_t Conversion::tasks() const { return batch * Bands(*this); }

void Conversion::Quantize(int64_t task, int rule, const uint32_t* seeds) const {
  const KeepingSubnormals scope;
  Band band(*this, task);
  if (scale_type == ScaleType::kE8m0) band.Quantize<float8_e8m0fnu>(Rule(rule), seeds);
  if (scale_type == ScaleType::kE4m3) band.Quantize<float8_e4m3fn>(Rule(rule), seeds);
  if (scale_type == ScaleType::kFloat32) band.Quantize<float32>(Rule(rule), seeds);
}

void Conversion::Dequantize(int64_t task, float limit) const {
  const KeepingSubnormals scope;
  Band(*this, task).Dequantize(limit);
}

}  // namespace jbs::cpu
