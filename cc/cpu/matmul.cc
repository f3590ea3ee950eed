#include "cc/cpu/matmul.h"

#include <algorithm>
#include <cstring>

namespace jbs::cpu {
namespace {

constexpr int64_t kIntegerTaskTokens = 32;  // their sums stay in L1

}  // namespace

std::vector<TokenBlock> Matmul::Blocks() const {
  const int64_t most = form() == Form::kIntegers ? kIntegerTaskTokens : kTaskTokens;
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
  const Form x_form = block.tokens == 1 && facts[row].has_digits ? Form::kDigits : form();
  const StripProduct product{
      .format = format,
      .tiles = tiles + tile_row * k_tiles * format.tile_bytes(),
      .float_scales = float_scales + channel * format.float_scales_per_row,
      .channels = count,
      .first_tile = first_k_tile(block.batch),
      .end_tile = end_k_tile(block.batch),
      .form = x_form,
      .x = Packed(x_form, row),
      .x_stride = padded_tokens(),
      .tokens = block.tokens,
      .is_extreme = std::any_of(facts + row, facts + row + block.tokens, [](auto each) { return each.is_extreme; }),
      .sums = sums};
  (x_form == Form::kFloats
       ? level->multiply_floats
       : (x_form == Form::kBfloat16 ? level->multiply_bfloat16 : level->multiply_integers))(product);

  const float* scales = row_scales + tile_row * kTileChannels;
  for (int64_t token = 0; token < block.tokens; ++token) {
    float* to = results(token);
    const double scale = facts[row + token].scale;
    for (int i = 0; i < count; ++i) to[i] = (sums[token][2 * i] + sums[token][2 * i + 1]) * scale * scales[i];
    for (int i = 0; bias != nullptr && i < count; ++i) to[i] += bias[channel + i];
  }
}

}  // namespace jbs::cpu
