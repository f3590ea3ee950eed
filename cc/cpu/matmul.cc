#include "cc/cpu/matmul.h"

#include <algorithm>
#include <cstring>

#include "cc/cpu/clones.h"

namespace jbs::cpu {
namespace {

constexpr int kLanes = 8;
using Floats = float __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
using Words = uint32_t __attribute__((vector_size(4 * kLanes), aligned(1), may_alias));

constexpr int64_t kTaskTokens = 96;
constexpr int kPanelChannels = 4;
constexpr int64_t kPanelTiles = 16;
constexpr int kBlockTokens = 3;  // with kPanelChannels, twelve sums: what AVX2's registers hold

// A few decoded channels, small enough to stay in L1. A tile's 64 values are in fragment order: four
// registers' worth of 16, in which value i belongs to MMA slice i % 4.
using Panel = float[kPanelChannels][kPanelTiles * kTileDepth];

// Stores `scales` times the E2M1 codes whose signs are at bit 31 and magnitudes at bits 24 to 22.
JBS_INLINE void StoreE2m1(float* to, const Words& placed, const Floats& scales) {
  constexpr uint32_t kHalf = 126u << 23;
  const Words magnitude = placed & 0x01c00000;
  const Words bits = magnitude >= 0x00800000 ? magnitude + kHalf : Words(magnitude != 0) & kHalf;
  *reinterpret_cast<Floats*>(to) = Floats(bits | (placed & 0x80000000)) * scales;
}

// The same bit moves as decode_e2m1 in cc/kernels/common/decoders.cuh.
JBS_INLINE void DecodeE2m1(const uint8_t* codes, const Floats (&scales)[2], float* const (&rows)[2]) {
  for (int lane = 0; lane < 16; lane += kLanes) {
    const Words word = *reinterpret_cast<const Words*>(codes + 4 * lane);
    const Words rotated = word >> 6 | word << 26;
    const Words pairs[4] = {word, rotated, rotated << 3, (word & 0x001b001b) * 0x4108};
    for (int i = 0; i < 4; ++i) {
      float* to = rows[i % 2] + i / 2 * 32 + lane;
      StoreE2m1(to, pairs[i] << 16, scales[i % 2]);
      StoreE2m1(to + 16, pairs[i], scales[i % 2]);
    }
  }
}

// Four codes, a byte each: {even, even, odd, odd} channels at two neighbours.
template <int kBits>
JBS_INLINE uint32_t Quartet(const uint8_t* tile, int64_t pair, int lane, int index) {
  uint32_t words[3];
  if constexpr (kBits == 8) {
    std::memcpy(words, tile + pair / 8 * 1024 + index * 128 + pair % 8 * 16 + lane * 4, 4);
    return words[0];
  }
  std::memcpy(words, tile + pair * 96 + lane * 24 + index / 4 * 12, 12);
  if (index % 4 < 3) return words[index % 4] >> 2 & 0x3f3f3f3f;
  return (words[0] & 0x03030303) | (words[1] & 0x03030303) << 2 | (words[2] & 0x03030303) << 4;
}

template <int kBits>
JBS_INLINE void DecodeByTable(const uint8_t* tile, int64_t pair, const float* values, const Floats (&scales)[2],
                              float* const (&rows)[2]) {
  for (int lane = 0; lane < 4; ++lane) {
#pragma GCC unroll 8
    for (int index = 0; index < 8; ++index) {
      const uint32_t codes = Quartet<kBits>(tile, pair, lane, index);
      const int slice = index / 2, half = index % 2;
      for (int i = 0; i < 4; ++i) {
        rows[i / 2][half * 32 + i % 2 * 16 + lane * 4 + slice] = values[codes >> 8 * i & 0xff] * scales[i / 2][slice];
      }
    }
  }
}

// Decodes `channel`, which is even, and its neighbour.
JBS_INLINE void DecodePair(const Matmul& m, int64_t matrix, int64_t channel, int64_t k_tile, float* const (&rows)[2]) {
  const int64_t tile_row = matrix * m.channel_tiles() + channel / kTileChannels;
  const uint8_t* tile = m.tiles + (tile_row * m.k_tiles + k_tile) * m.tile_bytes();
  const int64_t pair = channel % kTileChannels / 2;

  Floats scales[2] = {};
  for (int row = 0; row < 2; ++row) {
    if (m.tile_scales == 0) {
      const int64_t scale_row = matrix * m.channels + std::min(channel + row, m.channels - 1);
      scales[row] = Floats{} + m.float_scales[scale_row * m.float_scales_per_row + k_tile / m.tiles_per_float_scale];
      continue;
    }
    const uint8_t* bytes = tile + m.code_bytes() + pair * 2 * m.tile_scales + 2 * row;
    const auto scale = [&](int slice) {
      const int block = slice * m.tile_scales / 4;
      return m.scale_values[bytes[block / 2 * 4 + block % 2]];
    };
    const float a = scale(0), b = scale(1), c = scale(2), d = scale(3);
    scales[row] = Floats{a, b, c, d, a, b, c, d};
  }

  if (m.element_bits == 4) {
    DecodeE2m1(tile + pair * kTileDepth, scales, rows);
  } else if (m.element_bits == 6) {
    DecodeByTable<6>(tile, pair, m.code_values, scales, rows);
  } else {
    DecodeByTable<8>(tile, pair, m.code_values, scales, rows);
  }
}

template <int kTokens>
JBS_INLINE void AddProducts(const float* x, int64_t x_stride, const Panel& panel, int64_t depth,
                            float (*totals)[kPanelChannels]) {
  Floats sums[kTokens][kPanelChannels] = {};
  for (int64_t k = 0; k < depth; k += kLanes) {
    for (int channel = 0; channel < kPanelChannels; ++channel) {
      const Floats weights = *reinterpret_cast<const Floats*>(panel[channel] + k);
      for (int token = 0; token < kTokens; ++token) {
        sums[token][channel] += weights * *reinterpret_cast<const Floats*>(x + token * x_stride + k);
      }
    }
  }
  for (int token = 0; token < kTokens; ++token) {
    for (int channel = 0; channel < kPanelChannels; ++channel) {
      const Floats s = sums[token][channel];
      totals[token][channel] += ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]));
    }
  }
}

JBS_CLONED void MultiplyPanels(const Matmul& m, const TokenBlock& block, int64_t channel,
                               float (*totals)[kPanelChannels]) {
  const int64_t x_stride = m.k_tiles * kTileDepth;
  const float* rows = m.x + ((m.x_is_batched ? block.batch : 0) * m.tokens + block.first_token) * x_stride;
  const int64_t end_tile = m.end_k_tile(block.batch);
  alignas(64) Panel panel;
  for (int64_t first_tile = m.first_k_tile(block.batch); first_tile < end_tile; first_tile += kPanelTiles) {
    const float* x = rows + first_tile * kTileDepth;
    const int64_t tiles = std::min(kPanelTiles, end_tile - first_tile);
    for (int64_t tile = 0; tile < tiles; ++tile) {
      for (int row = 0; row < kPanelChannels; row += 2) {
        DecodePair(m, block.matrix, channel + row, first_tile + tile,
                   {panel[row] + tile * kTileDepth, panel[row + 1] + tile * kTileDepth});
      }
    }
    int64_t token = 0;
    for (; token + kBlockTokens <= block.tokens; token += kBlockTokens) {
      AddProducts<kBlockTokens>(x + token * x_stride, x_stride, panel, tiles * kTileDepth, totals + token);
    }
    for (; token < block.tokens; ++token) {
      AddProducts<1>(x + token * x_stride, x_stride, panel, tiles * kTileDepth, totals + token);
    }
  }
}

}  // namespace

std::vector<TokenBlock> Matmul::Blocks() const {
  std::vector<TokenBlock> blocks;
  for (int64_t index = 0; index < batch; ++index) {
    const auto add = [&](int64_t matrix, int64_t token, int64_t end) {
      for (; token < end; token += kTaskTokens)
        blocks.push_back({index, matrix, token, std::min(kTaskTokens, end - token)});
    };
    const int32_t* bound = bounds + index * (runs + 1);
    for (int64_t run = 0; run < runs; ++run) add(first_matrices[index] + run, bound[run], bound[run + 1]);
    add(TokenBlock::kNoMatrix, 0, bound[0]);
    add(TokenBlock::kNoMatrix, bound[runs], tokens);
  }
  return blocks;
}

void Matmul::Run(const TokenBlock& block, int64_t channel_tile) const {
  const int64_t first = channel_tile * kTileChannels, end = std::min(first + kTileChannels, channels);
  const auto row = [&](int64_t token) { return out + (block.batch * tokens + block.first_token + token) * channels; };
  // An empty sum is zero even under a row scale of NaN.
  if (block.matrix == TokenBlock::kNoMatrix || first_k_tile(block.batch) == end_k_tile(block.batch)) {
    for (int64_t token = 0; token < block.tokens; ++token) std::fill(row(token) + first, row(token) + end, 0.f);
    return;
  }

  const float *scales = row_scales + block.matrix * channel_tiles() * kTileChannels,
              *biases = bias + block.matrix * channels;
  for (int64_t base = first; base < end; base += kPanelChannels) {
    float totals[kTaskTokens][kPanelChannels] = {};
    MultiplyPanels(*this, block, base, totals);
    for (int64_t token = 0; token < block.tokens; ++token) {
      for (int64_t channel = base; channel < std::min(base + kPanelChannels, end); ++channel) {
        row(token)[channel] = totals[token][channel - base] * scales[channel] + biases[channel];
      }
    }
  }
}

}  // namespace jbs::cpu
