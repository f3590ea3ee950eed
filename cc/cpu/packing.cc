// Puts a matmul's activations in the form that its kernel reads.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "cc/cpu/matmul.h"

namespace jbs::cpu {
namespace {

// A token's largest mxint8 scale counts as two to this power: no sum overflows, and far smaller blocks still count.
constexpr int kTopIntegerScale = 60;
constexpr int kHalfDepth = kSideDepth / 2;

// Digits are the faster form for a token that meets its matrix alone. They lie after the floats, which any token fits.
bool TriesDigits(const Matmul& m) {
  return m.form() == Form::kFloats && m.dtype == Dtype::kBfloat16 && m.tokens <= m.runs && m.format.element.bits == 4 &&
         m.format.scale_type != ScaleType::kFloat32;
}

int64_t TileBytes(Form form) {
  constexpr int64_t kBytes[] = {sizeof(FloatTile), sizeof(Bfloat16Tile), sizeof(IntegerTile), sizeof(DigitTile)};
  return kBytes[int(form)];
}

int64_t PackedTiles(const Matmul& m) { return (m.x_is_batched ? m.batch : 1) * m.k_tiles * m.padded_tokens(); }

// Calls `pack(to, values)` for each tile of a row of `length`, with zeros past its end.
template <class Tile, class T>
void ForEachTile(const Matmul& m, int64_t row, int64_t length, auto pack) {
  const T* from = static_cast<const T*>(m.x) + row * length;
  Tile* to = reinterpret_cast<Tile*>(m.Packed(Tile::kForm, row));
  const int64_t stride = m.padded_tokens();
  for (int64_t start = 0; start < m.k_tiles * kTileDepth; start += kTileDepth, to += stride) {
    if (start + kTileDepth <= length) {
      pack(*to, from + start);
    } else {
      T padded[kTileDepth] = {};
      if (start < length) std::copy(from + start, from + length, padded);
      pack(*to, padded);
    }
  }
}

template <class T>
TokenFacts PackFloats(const Matmul& m, int64_t row) {
  u32 is_extreme = 0;
  ForEachTile<FloatTile, T>(m, row, m.depth, [&](FloatTile& to, const T* values) {
    for (int k = 0; k < kSideDepth; ++k) {
      for (int side = 0; side < 2; ++side) {
        const float size = fabsf(to.values[k][side] = widen(values[side * kSideDepth + k]));
        const bool is_huge_or_nan = !(size <= 0x1p64f), is_tiny = (size < 0x1p-100f) & (size != 0);
        is_extreme |= is_huge_or_nan | is_tiny;
      }
    }
  });
  return {1, is_extreme != 0};
}

void Interleave(Bfloat16Tile& to, const u16* values) {
  for (int k = 0; k < kSideDepth; k += 2) {
    for (int side = 0; side < 2; ++side) std::memcpy(to.values[k / 2][side], values + side * kSideDepth + k, 4);
  }
}

TokenFacts PackBfloat16(const Matmul& m, int64_t row) {
  ForEachTile<Bfloat16Tile, u16>(m, row, m.depth, Interleave);
  return {1, false};
}

// The scales of a token's mxint8 blocks, in turn, relative to the largest.
class BlockScales {
 public:
  BlockScales(const Matmul& m, int64_t row)
      : next_(m.x_scales + row * (m.depth / kSideDepth)),
        end_(next_ + m.depth / kSideDepth),
        top_(*std::max_element(next_, end_)) {}

  float Next() { return next_ < end_ ? from_bits(std::max(*next_++ - top_ + kTopIntegerScale + 127, 0) << 23) : 0; }
  // What that leaves to the sums. A code counts sixty-fourths.
  double Rest() const {
    return top_ == 0xff ? std::numeric_limits<double>::quiet_NaN() : std::ldexp(1., top_ - 127 - kTopIntegerScale - 6);
  }

 private:
  const u8 *next_, *end_;
  int top_;
};

// A code times its scale is exact in bfloat16.
TokenFacts PackIntegersAsBfloat16(const Matmul& m, int64_t row) {
  BlockScales scales(m, row);
  ForEachTile<Bfloat16Tile, int8_t>(m, row, m.depth, [&](Bfloat16Tile& to, const int8_t* codes) {
    u16 values[kTileDepth];
    for (int start = 0; start < kTileDepth; start += kSideDepth) {
      const float scale = scales.Next();
      for (int k = start; k < start + kSideDepth; ++k) values[k] = to_bits(codes[k] * scale) >> 16;
    }
    Interleave(to, values);
  });
  return {scales.Rest(), false};
}

void SetSide(IntegerHalf& to, int side, const int8_t* codes, float scale) {
  for (int k = 0; k < kHalfDepth; k += 4) std::memcpy(to.codes[k / 4][side], codes + k, 4);
  to.corrections[side] = -IntegerHalf::kCodeOffset * std::accumulate(codes, codes + kHalfDepth, 0);
  to.scales[side] = scale;
}

TokenFacts PackIntegers(const Matmul& m, int64_t row) {
  BlockScales scales(m, row);
  ForEachTile<IntegerTile, int8_t>(m, row, m.depth, [&](IntegerTile& to, const int8_t* codes) {
    for (int side = 0; side < 2; ++side, codes += kSideDepth) {
      const float scale = scales.Next();
      for (int half = 0; half < 2; ++half) SetSide(to.halves[half], side, codes + half * kHalfDepth, scale);
    }
  });
  return {scales.Rest() / 2, false};  // codes meet twice a weight
}

struct Taken {
  bool needs_both, is_all;
};

// Moves the top sixteen bits of half a side from `rest` to two digits, exactly.
Taken TakeDigits(float* __restrict rest, IntegerHalf* to, int side) {
  int16_t exponent = 16;  // of the largest, but so that the unit is a normal number
  JBS_VECTORIZE
  for (int k = 0; k < kHalfDepth; ++k) exponent = std::max<int16_t>(exponent, to_bits(rest[k]) >> 23 & 0xff);
  const float unit = from_bits((exponent - 14) << 23), inverse = from_bits((254 + 14 - exponent) << 23);
  int8_t high[kHalfDepth], low[kHalfDepth], any_low = 0;
  u32 left = 0;
  JBS_VECTORIZE
  for (int k = 0; k < kHalfDepth; ++k) {
    const int16_t units = std::min<int16_t>(int(rest[k] * inverse), 127 * 256 + 127);
    high[k] = (units + 128) >> 8, any_low |= low[k] = units;
    left |= to_bits(rest[k] -= units * unit) << 1;
  }
  SetSide(to[0], side, high, 128 * unit), SetSide(to[1], side, low, unit / 2);  // codes meet twice a weight
  return {any_low != 0, left == 0};
}

// The number of digits that both sides of a half take, or zero if that is too many.
int SplitHalf(const bfloat16* values, IntegerHalf* to) {
  float rest[2][kHalfDepth];
  for (int side = 0; side < 2; ++side) {
    for (int k = 0; k < kHalfDepth; ++k) rest[side][k] = widen(values[side * kSideDepth + k]);
  }
  for (int count = 0; count < DigitTile::kMostDigits; count += 2) {
    const Taken first = TakeDigits(rest[0], to + count, 0), last = TakeDigits(rest[1], to + count, 1);
    if (first.is_all && last.is_all) return count + (count == 0 || first.needs_both || last.needs_both ? 2 : 1);
  }
  return 0;
}

// For a token that is not extreme. False if some of it does not fit.
bool PackDigits(const Matmul& m, int64_t row) {
  bool fits = true;
  ForEachTile<DigitTile, bfloat16>(m, row, m.depth, [&](DigitTile& to, const bfloat16* values) {
    for (int half = 0; half < 2 && fits; ++half) {
      fits = (to.counts[half] = SplitHalf(values + half * kHalfDepth, to.digits[half])) != 0;
    }
  });
  return fits;
}

}  // namespace

Form Matmul::form() const {
  if (x_scales != nullptr) {
    return level->has_matrix_unit && tokens > kMatrixTokens * runs ? Form::kBfloat16 : Form::kIntegers;
  }
  const bool has_many = tokens > kDirectTokens * runs;
  const bool is_exact = dtype == Dtype::kBfloat16 && format.scale_type != ScaleType::kFloat32;
  return is_exact && level->multiply_bfloat16 && has_many ? Form::kBfloat16 : Form::kFloats;
}

// A matrix unit reads past the last token. The padding also keeps a power of two from mapping tiles to the same sets.
int64_t Matmul::padded_tokens() const {
  return tokens + (level->has_matrix_unit && form() == Form::kBfloat16 ? kMatrixTokens : 0);
}

int64_t Matmul::packed_bytes() const {
  return PackedTiles(*this) * (TileBytes(form()) + (TriesDigits(*this) ? sizeof(DigitTile) : 0));
}

uint8_t* Matmul::Packed(Form form, int64_t row) const {
  uint8_t* start = packed + (form == Form::kDigits ? PackedTiles(*this) * sizeof(FloatTile) : 0);
  return start + (row / tokens * k_tiles * padded_tokens() + row % tokens) * TileBytes(form);
}

void Matmul::Pack(int64_t row) const {
  const auto floats = dtype == Dtype::kBfloat16
                          ? PackFloats<bfloat16>
                          : (dtype == Dtype::kFloat16 ? PackFloats<float16> : PackFloats<float32>);
  const auto halves = x_scales == nullptr ? PackBfloat16 : PackIntegersAsBfloat16;
  facts[row] = (form() == Form::kFloats ? floats : (form() == Form::kBfloat16 ? halves : PackIntegers))(*this, row);
  facts[row].has_digits = TriesDigits(*this) && !facts[row].is_extreme && PackDigits(*this, row);
}

}  // namespace jbs::cpu
