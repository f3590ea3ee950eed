#include "cc/cpu/matmul.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

namespace jbs::cpu {
namespace {

constexpr int64_t kIntegerTaskTokens = 32;  // their sums stay in L1
// A token's largest mxint8 scale counts as two to this power: no sum overflows, and far smaller blocks still count.
constexpr int kTopIntegerScale = 60;

enum class Form { kFloats, kBfloat16, kIntegers };

Form FormOf(const Matmul& m) {
  const bool has_many = m.tokens > kDirectTokens * m.runs;
  if (m.x_scales != nullptr) return has_many && m.level->has_matrix_unit ? Form::kBfloat16 : Form::kIntegers;
  const bool is_exact = m.dtype == Dtype::kBfloat16 && m.format.scale_type != ScaleType::kFloat32;
  return is_exact && m.level->multiply_bfloat16 && has_many ? Form::kBfloat16 : Form::kFloats;
}

int64_t TileBytes(Form form) {
  return form == Form::kFloats ? sizeof(FloatTile)
                               : (form == Form::kBfloat16 ? sizeof(Bfloat16Tile) : sizeof(IntegerTile));
}

// A matrix unit reads past the last token. The padding also keeps a power of two from mapping tiles to the same sets.
int64_t PaddedTokens(const Matmul& m) {
  return m.tokens + (m.level->has_matrix_unit && FormOf(m) == Form::kBfloat16 ? kMatrixTokens : 0);
}

// Packed x is [batch or 1, tiles, padded tokens].
uint8_t* PackedAt(const Matmul& m, int64_t row, int64_t tile) {
  return m.packed + ((row / m.tokens * m.k_tiles + tile) * PaddedTokens(m) + row % m.tokens) * TileBytes(FormOf(m));
}

// Calls `pack(to, values)` for each tile of a row of `length`, with zeros past its end.
template <class Tile, class T>
void ForEachTile(const Matmul& m, int64_t row, int64_t length, auto pack) {
  const T* from = static_cast<const T*>(m.x) + row * length;
  Tile* to = reinterpret_cast<Tile*>(PackedAt(m, row, 0));
  const int64_t stride = PaddedTokens(m);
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
        is_extreme |= (size > 0x1p64f) | ((size < 0x1p-100f) & (size != 0));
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

TokenFacts PackIntegers(const Matmul& m, int64_t row) {
  BlockScales scales(m, row);
  ForEachTile<IntegerTile, int8_t>(m, row, m.depth, [&](IntegerTile& to, const int8_t* codes) {
    for (int side = 0; side < 2; ++side, codes += kSideDepth) {
      for (int k = 0; k < kSideDepth; k += 4) std::copy_n(codes + k, 4, to.codes[k / 4][side]);
      for (int half = 0; half < 2; ++half) {
        int sum = 0;
        for (int k = 0; k < kSideDepth / 2; ++k) sum += codes[half * kSideDepth / 2 + k];
        to.corrections[half][side] = -IntegerTile::kCodeOffset * sum;
      }
      to.scales[side] = scales.Next();
    }
  });
  return {scales.Rest() / 2, false};  // codes meet twice a weight
}

}  // namespace

int64_t Matmul::packed_bytes() const {
  return (x_is_batched ? batch : 1) * k_tiles * PaddedTokens(*this) * TileBytes(FormOf(*this));
}

void Matmul::Pack(int64_t row) const {
  const auto floats = dtype == Dtype::kBfloat16
                          ? PackFloats<bfloat16>
                          : (dtype == Dtype::kFloat16 ? PackFloats<float16> : PackFloats<float32>);
  const auto halves = x_scales == nullptr ? PackBfloat16 : PackIntegersAsBfloat16;
  const Form form = FormOf(*this);
  facts[row] = (form == Form::kFloats ? floats : (form == Form::kBfloat16 ? halves : PackIntegers))(*this, row);
}

std::vector<TokenBlock> Matmul::Blocks() const {
  const int64_t most = FormOf(*this) == Form::kIntegers ? kIntegerTaskTokens : kTaskTokens;
  std::vector<TokenBlock> blocks;
  for (int64_t index = 0; index < batch; ++index) {
    const auto add = [&](int64_t matrix, int64_t token, int64_t end) {
      for (; token < end; token += most) blocks.push_back({index, matrix, token, std::min(most, end - token)});
    };
    const int32_t* bound = bounds + index * (runs + 1);
    for (int64_t run = 0; run < runs; ++run) add(first_matrices[index] + run, bound[run], bound[run + 1]);
    add(TokenBlock::kNoMatrix, 0, bound[0]);
    add(TokenBlock::kNoMatrix, bound[runs], tokens);
  }
  return blocks;
}

void Matmul::Run(const TokenBlock& block, int64_t channel_tile) const {
  const int64_t first = channel_tile * kTileChannels;
  const int count = std::min<int64_t>(kTileChannels, channels - first);
  const auto results = [&](int64_t token) {
    return out + (block.batch * tokens + block.first_token + token) * channels + first;
  };
  // An empty sum is zero even under a row scale of NaN.
  if (block.matrix == TokenBlock::kNoMatrix || first_k_tile(block.batch) == end_k_tile(block.batch)) {
    for (int64_t token = 0; token < block.tokens; ++token) std::fill_n(results(token), count, 0.f);
    return;
  }

  const int64_t row = (x_is_batched ? block.batch : 0) * tokens + block.first_token;
  const int64_t tile_row = block.matrix * channel_tiles() + channel_tile, channel = block.matrix * channels + first;
  alignas(64) TokenSums sums[kTaskTokens];
  std::memset(sums, 0, block.tokens * sizeof(TokenSums));
  const StripProduct product{
      .format = format,
      .tiles = tiles + tile_row * k_tiles * format.tile_bytes(),
      .float_scales = float_scales + channel * format.float_scales_per_row,
      .channels = count,
      .first_tile = first_k_tile(block.batch),
      .end_tile = end_k_tile(block.batch),
      .x = PackedAt(*this, row, 0),
      .x_stride = PaddedTokens(*this),
      .tokens = block.tokens,
      .is_extreme = std::any_of(facts + row, facts + row + block.tokens, [](auto each) { return each.is_extreme; }),
      .sums = sums};
  const Form form = FormOf(*this);
  (form == Form::kFloats ? level->multiply_floats
                         : (form == Form::kBfloat16 ? level->multiply_bfloat16 : level->multiply_integers))(product);

  const float* scales = row_scales + tile_row * kTileChannels;
  for (int64_t token = 0; token < block.tokens; ++token) {
    float* to = results(token);
    const double scale = facts[row + token].scale;
    for (int i = 0; i < count; ++i) to[i] = (sums[token][2 * i] + sums[token][2 * i + 1]) * scale * scales[i];
    for (int i = 0; bias != nullptr && i < count; ++i) to[i] += bias[channel + i];
  }
}

}  // namespace jbs::cpu
