// This file chooses the form in which a matmul's microkernel reads x, and packs x into it. microkernel.h defines the
// forms, and the terms side, half and digit.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <utility>

#include "cc/cpu/matmul.h"

namespace jbs::cpu {
namespace {

// A row's mxint8 scales are shifted so that the largest is 2 to this power. No accumulator can then overflow, and much
// smaller blocks still contribute.
constexpr int kMaxScaleExponent = 60;
// An integer weight's scales may have any size, since no row scale evens them out. So the row's largest scale keeps its
// own exponent within this range. Then an accumulator overflows or underflows only if the result does.
constexpr int kLeastOwnExponent = -26, kGreatestOwnExponent = 100;
constexpr int kHalfK = kSideK / 2;

// Returns whether rows are also packed as digits, the faster form for a row that has its weight matrix to itself. Not
// every row fits in digits, so they are stored in addition to the float32 form, after it.
bool TriesDigits(const Matmul& matmul) {
  return matmul.form() == PackedForm::kF32 && matmul.dtype == Dtype::kBfloat16 && matmul.m <= matmul.groups &&
         matmul.format.has_int8_kernel();
}

int64_t TileBytes(PackedForm form) {
  constexpr int64_t kBytes[] = {sizeof(F32Tile), sizeof(Bf16Tile), sizeof(Int8Tile), sizeof(DigitTile)};
  return kBytes[int(form)];
}

int64_t PackedTiles(const Matmul& matmul) {
  return (matmul.x_is_batched ? matmul.batch : 1) * matmul.k_tiles * matmul.padded_m();
}

// Calls `pack(to, values)` for each K tile of a row of x. The row has `length` values, and is padded with zeros.
template <class Tile, class T>
void ForEachTile(const Matmul& matmul, int64_t row, int64_t length, auto pack) {
  const T* from = static_cast<const T*>(matmul.x) + row * length;
  Tile* to = reinterpret_cast<Tile*>(matmul.Packed(Tile::kForm, row));
  const int64_t stride = matmul.padded_m();
  for (int64_t start = 0; start < matmul.k_tiles * kTileK; start += kTileK, to += stride) {
    if (start + kTileK <= length) {
      pack(*to, from + start);
    } else {
      T padded[kTileK] = {};
      if (start < length) std::copy(from + start, from + length, padded);
      pack(*to, padded);
    }
  }
}

template <class T>
RowInfo PackF32(const Matmul& matmul, int64_t row) {
  u32 is_extreme = 0;
  ForEachTile<F32Tile, T>(matmul, row, matmul.k, [&](F32Tile& to, const T* values) {
    for (int k = 0; k < kSideK; ++k) {
      for (int side = 0; side < 2; ++side) {
        const float size = fabsf(to.values[k][side] = widen(values[side * kSideK + k]));
        const bool is_huge_or_nan = !(size <= 0x1p64f), is_tiny = (size < 0x1p-100f) & (size != 0);
        is_extreme |= is_huge_or_nan | is_tiny;
      }
    }
  });
  return {1, is_extreme != 0};
}

void Interleave(Bf16Tile& to, const u16* values) {
  for (int k = 0; k < kSideK; k += 2) {
    for (int side = 0; side < 2; ++side) std::memcpy(to.values[k / 2][side], values + side * kSideK + k, 4);
  }
}

RowInfo PackBf16(const Matmul& matmul, int64_t row) {
  ForEachTile<Bf16Tile, u16>(matmul, row, matmul.k, Interleave);
  return {1, false};
}

// `BlockScales` reads a row's mxint8 scales in order, relative to the row's largest.
class BlockScales {
 public:
  BlockScales(const Matmul& matmul, int64_t row)
      : next_(matmul.x_scales + row * (matmul.k / kSideK)),
        end_(next_ + matmul.k / kSideK),
        max_byte_(*std::max_element(next_, end_)),
        max_exponent_(matmul.format.is_integer()
                          ? std::clamp(max_byte_ - 127 - 6, kLeastOwnExponent, kGreatestOwnExponent)
                          : kMaxScaleExponent) {}

  float Next() { return next_ < end_ ? from_bits(std::max(*next_++ - max_byte_ + max_exponent_ + 127, 0) << 23) : 0; }
  // Returns the factor that `Next` leaves out. It includes 2^-6, which is the unit of an mxint8 code.
  double RowScale() const {
    return max_byte_ == 0xff ? std::numeric_limits<double>::quiet_NaN()
                             : std::ldexp(1., max_byte_ - 127 - max_exponent_ - 6);
  }

 private:
  const u8 *next_, *end_;
  int max_byte_, max_exponent_;
};

// Packs an mxint8 row for AMX. A code times its scale is exact in bfloat16.
RowInfo PackInt8AsBf16(const Matmul& matmul, int64_t row) {
  BlockScales scales(matmul, row);
  ForEachTile<Bf16Tile, int8_t>(matmul, row, matmul.k, [&](Bf16Tile& to, const int8_t* codes) {
    u16 values[kTileK];
    for (int start = 0; start < kTileK; start += kSideK) {
      const float scale = scales.Next();
      for (int k = start; k < start + kSideK; ++k) values[k] = to_bits(codes[k] * scale) >> 16;
    }
    Interleave(to, values);
  });
  return {scales.RowScale(), false};
}

void SetSide(Int8Half& to, int side, const int8_t* codes, float scale, const WeightFormat& weight) {
  for (int k = 0; k < kHalfK; k += 4) std::memcpy(to.codes[k / 4][side], codes + k, 4);
  to.corrections[side] = -weight.code_offset() * std::accumulate(codes, codes + kHalfK, 0);
  to.scales[side] = scale;
}

RowInfo PackInt8(const Matmul& matmul, int64_t row) {
  BlockScales scales(matmul, row);
  ForEachTile<Int8Tile, int8_t>(matmul, row, matmul.k, [&](Int8Tile& to, const int8_t* codes) {
    for (int side = 0; side < 2; ++side, codes += kSideK) {
      const float scale = scales.Next();
      for (int half = 0; half < 2; ++half) SetSide(to.halves[half], side, codes + half * kHalfK, scale, matmul.format);
      if (matmul.format.halves_share_scale()) {
        to.halves[0].corrections[side] += std::exchange(to.halves[1].corrections[side], 0);
      }
    }
  });
  return {scales.RowScale() * matmul.format.code_unit(), false};
}

// A `DigitPair` reports on the two digits that `TakeDigits` wrote.
struct DigitPair {
  bool needs_both;  // whether any low digit is not zero
  bool is_exact;    // whether nothing is left over
};

// Moves the top 16 bits of one half of a side from `rest` into the digits `to[0]` and `to[1]`, exactly.
DigitPair TakeDigits(float* __restrict rest, Int8Half* to, int side, const WeightFormat& weight) {
  int16_t exponent = 16;  // the largest value's exponent, but at least enough that `unit` is normal
  JBS_VECTORIZE
  for (int k = 0; k < kHalfK; ++k) exponent = std::max<int16_t>(exponent, to_bits(rest[k]) >> 23 & 0xff);
  const float unit = from_bits((exponent - 14) << 23), inverse = from_bits((254 + 14 - exponent) << 23);
  int8_t high[kHalfK], low[kHalfK], any_low = 0;
  u32 left = 0;
  JBS_VECTORIZE
  for (int k = 0; k < kHalfK; ++k) {
    const int16_t units = std::min<int16_t>(int(rest[k] * inverse), 127 * 256 + 127);
    high[k] = (units + 128) >> 8;
    low[k] = units;
    any_low |= low[k];
    rest[k] -= units * unit;
    left |= to_bits(rest[k]) << 1;
  }
  SetSide(to[0], side, high, 256 * unit * weight.code_unit(), weight);
  SetSide(to[1], side, low, unit * weight.code_unit(), weight);
  return {any_low != 0, left == 0};
}

// Splits one half of both sides into digits. Returns how many it needs, or zero if that is more than `kMaxDigits`.
int SplitHalf(const bfloat16* values, Int8Half* to, const WeightFormat& weight) {
  float rest[2][kHalfK];
  for (int side = 0; side < 2; ++side) {
    for (int k = 0; k < kHalfK; ++k) rest[side][k] = widen(values[side * kSideK + k]);
  }
  for (int count = 0; count < DigitTile::kMaxDigits; count += 2) {
    const DigitPair first = TakeDigits(rest[0], to + count, 0, weight);
    const DigitPair last = TakeDigits(rest[1], to + count, 1, weight);
    if (first.is_exact && last.is_exact) return count + (count == 0 || first.needs_both || last.needs_both ? 2 : 1);
  }
  return 0;
}

// Packs a row that is not extreme as digits. Returns false if any half needs too many.
bool PackDigits(const Matmul& matmul, int64_t row) {
  bool fits = true;
  ForEachTile<DigitTile, bfloat16>(matmul, row, matmul.k, [&](DigitTile& to, const bfloat16* values) {
    for (int half = 0; half < 2 && fits; ++half) {
      fits = (to.counts[half] = SplitHalf(values + half * kHalfK, to.digits[half], matmul.format)) != 0;
    }
  });
  return fits;
}

}  // namespace

PackedForm Matmul::form() const {
  const bool is_exact_in_bfloat16 = format.scale_type == ScaleType::kE8m0 || format.scale_type == ScaleType::kE4m3;
  if (x_scales != nullptr) {
    return is_exact_in_bfloat16 && isa->has_amx && m > kAmxTileM * groups ? PackedForm::kBf16 : PackedForm::kInt8;
  }
  const bool has_many = m > kMaxGemvM * groups;
  const bool suits_bfloat16 = dtype == Dtype::kBfloat16 && (is_exact_in_bfloat16 || may_round_weight);
  return suits_bfloat16 && isa->matmul_bf16 && has_many ? PackedForm::kBf16 : PackedForm::kF32;
}

// AMX reads past the last row, so its rows are padded. The padding also keeps a power-of-two M from mapping every K
// tile to the same cache sets.
int64_t Matmul::padded_m() const { return m + (isa->has_amx && form() == PackedForm::kBf16 ? kAmxTileM : 0); }

int64_t Matmul::packed_bytes() const {
  return PackedTiles(*this) * (TileBytes(form()) + (TriesDigits(*this) ? sizeof(DigitTile) : 0));
}

uint8_t* Matmul::Packed(PackedForm form, int64_t row) const {
  uint8_t* start = packed + (form == PackedForm::kDigits ? PackedTiles(*this) * sizeof(F32Tile) : 0);
  return start + (row / m * k_tiles * padded_m() + row % m) * TileBytes(form);
}

void Matmul::Pack(int64_t row) const {
  const auto pack_f32 =
      dtype == Dtype::kBfloat16 ? PackF32<bfloat16> : (dtype == Dtype::kFloat16 ? PackF32<float16> : PackF32<float32>);
  const auto pack_bf16 = x_scales == nullptr ? PackBf16 : PackInt8AsBf16;
  row_info[row] =
      (form() == PackedForm::kF32 ? pack_f32 : (form() == PackedForm::kBf16 ? pack_bf16 : PackInt8))(*this, row);
  row_info[row].has_digits = TriesDigits(*this) && !row_info[row].is_extreme && PackDigits(*this, row);
}

}  // namespace jbs::cpu
