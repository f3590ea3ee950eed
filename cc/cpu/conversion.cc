#include "cc/cpu/conversion.h"

#include <algorithm>
#include <cstring>

#include "cc/cpu/clones.h"
#include "common/blocks.cuh"

namespace jbs::cpu {
namespace {

// Of a transposed matrix, a band then uses all of each cache line that it touches.
constexpr int64_t kBandRows = 32;

int64_t BandRows(const Conversion& c) { return std::max(kBandRows, c.block_rows); }
int64_t Bands(const Conversion& c) { return (c.rows + BandRows(c) - 1) / BandRows(c); }

// A run is a block's whole row in a format with scale bytes, and a part of one with float32 scales.
template <class Scale>
class Band {
 public:
  Band(const Conversion& c, int64_t task)
      : c_(c),
        element_{c.encoding[0], c.encoding[1], c.encoding[2], c.encoding[3], c.encoding[4], c.encoding[5] != 0},
        matrix_(task / Bands(c)),
        first_row_(task % Bands(c) * BandRows(c)),
        step_(c.is_transposed ? c.rows : 1) {}

  void Quantize(Rule rule, const uint32_t* seeds) const {
    ForEachBlock([&](int64_t first_row, int64_t block) {
      Run run{};
      float amax = 0;
      ForEachRun(first_row, block, [&](int64_t row, int64_t column) {
        run = Load(row, column);
        amax = max_or_nan(amax, largest_magnitude(run));
      });
      const auto scale = choose_scale(Scale{}, element_, rule, amax, run, TensorScale(first_row));
      static_cast<StoredScale<Scale>*>(c_.scales)[ScaleIndex(first_row, block)] = scale.stored;

      ForEachRun(first_row, block, [&](int64_t row, int64_t column) {
        if (kSame<Scale, float32> || c_.block_rows > 1) run = Load(row, column);
        if (seeds == nullptr) return StoreCodes(row, column, encode_run(element_, scale, run, ToNearest{}), scale);
        const uint32_t* seed = seeds + 2 * (matrix_ * c_.rows + row);
        StoreCodes(row, column, encode_run(element_, scale, run, Stochastically{u32(column), seed[0], seed[1]}), scale);
      });
    });
  }

  void Dequantize() const {
    float values[256];
    for (u32 code = 0; code < 256; ++code) values[code] = decode(element_, code);
    ForEachBlock([&](int64_t first_row, int64_t block) {
      const float scale = widen(static_cast<const Scale*>(c_.scales)[ScaleIndex(first_row, block)]);
      ForEachRun(first_row, block, [&](int64_t row, int64_t column) {
        const u8* codes = Codes(row, column);
        Run run{};
        for (int i = 0; i < Room(column); ++i) {
          run[i] = values[code_at(codes, i, element_.bits) & 0xff] * scale * TensorScale(row);
        }
        OnPlain(row, column, [&]<class T>(T* to) {
          for (int i = 0; i < Room(column); ++i) to[i * step_] = narrow<T>(run[i]);
        });
      });
    });
  }

 private:
  static constexpr int kRun = kSame<Scale, float8_e4m3fn> ? 16 : 32;
  using Run = Vector<float, kRun>;

  void ForEachBlock(auto visit) const {
    const int64_t end_row = std::min(first_row_ + BandRows(c_), c_.rows);
    for (int64_t block = 0; block < c_.blocks(); ++block) {
      for (int64_t row = first_row_; row < end_row; row += c_.block_rows) visit(row, block);
    }
  }

  void ForEachRun(int64_t first_row, int64_t block, auto visit) const {
    for (int64_t column = block * c_.block; column < (block + 1) * c_.block; column += kRun) {
      for (int64_t row = first_row; row < std::min(first_row + c_.block_rows, c_.rows); ++row) visit(row, column);
    }
  }

  void OnPlain(int64_t row, int64_t column, auto visit) const {
    const int64_t offset = matrix_ * c_.rows * c_.length + row * (c_.is_transposed ? 1 : c_.length) + column * step_;
    if (c_.dtype == Dtype::kBfloat16) visit(static_cast<bfloat16*>(c_.plain) + offset);
    if (c_.dtype == Dtype::kFloat16) visit(static_cast<float16*>(c_.plain) + offset);
    if (c_.dtype == Dtype::kFloat32) visit(static_cast<float32*>(c_.plain) + offset);
  }

  Run Load(int64_t row, int64_t column) const {
    Run run{};
    OnPlain(row, column, [&](const auto* from) {
      for (int i = 0; i < Room(column); ++i) run[i] = widen(from[i * step_]);
    });
    return run;
  }

  void StoreCodes(int64_t row, int64_t column, const Vector<u32, kRun / 4>& quartets, const auto& scale) const {
    alignas(16) u8 bytes[kRun];
    if (element_.bits == 4) store_codes<4>(bytes, quartets, scale.is_finite);
    if (element_.bits == 6) store_codes<6>(bytes, quartets, scale.is_finite);
    if (element_.bits == 8) store_codes<8>(bytes, quartets, scale.is_finite);
    const int64_t codes = std::min<int64_t>(kRun, c_.blocks() * c_.block - column);
    std::memcpy(Codes(row, column), bytes, codes * element_.bits / 8);
  }

  int Room(int64_t column) const { return std::min<int64_t>(kRun, c_.length - column); }
  u8* Codes(int64_t row, int64_t column) const {
    return c_.data + (matrix_ * c_.rows + row) * c_.row_bytes() + column * element_.bits / 8;
  }
  int64_t ScaleIndex(int64_t row, int64_t block) const {
    return (matrix_ * c_.scale_rows() + row / c_.block_rows) * c_.blocks() + block;
  }
  float TensorScale(int64_t row) const {
    return kSame<Scale, float8_e4m3fn> ? c_.tensor_scales[matrix_ * c_.rows + row] : 1.f;
  }

  const Conversion c_;
  const Encoding element_;
  const int64_t matrix_, first_row_, step_;
};

void OnBand(const Conversion& c, int64_t task, auto visit) {
  if (c.scale_type == ScaleType::kE8m0) visit(Band<float8_e8m0fnu>(c, task));
  if (c.scale_type == ScaleType::kE4m3) visit(Band<float8_e4m3fn>(c, task));
  if (c.scale_type == ScaleType::kFloat32) visit(Band<float32>(c, task));
}

JBS_CLONED_WHOLE void QuantizeBand(const Conversion& c, int64_t task, Rule rule, const uint32_t* seeds) {
  OnBand(c, task, [&](const auto& band) { band.Quantize(rule, seeds); });
}

JBS_CLONED_WHOLE void DequantizeBand(const Conversion& c, int64_t task) {
  OnBand(c, task, [](const auto& band) { band.Dequantize(); });
}

}  // namespace

int64_t Conversion::tasks() const { return batch * Bands(*this); }

void Conversion::Quantize(int64_t task, int rule, const uint32_t* seeds) const {
  const KeepingSubnormals scope;
  QuantizeBand(*this, task, Rule(rule), seeds);
}

void Conversion::Dequantize(int64_t task) const {
  const KeepingSubnormals scope;
  DequantizeBand(*this, task);
}

}  // namespace jbs::cpu
