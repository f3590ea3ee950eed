// This file cuts a matmul into tasks, and runs a task: the active ISA's microkernel, and then the scales and bias.
#include "cc/cpu/matmul.h"

#include <algorithm>
#include <cstring>

namespace jbs::cpu {
namespace {

constexpr int64_t kInt8BlockM = 32;  // so that a block's accumulators stay in L1

}  // namespace

std::vector<RowBlock> Matmul::Blocks() const {
  const int64_t block_m = form() == PackedForm::kInt8 ? kInt8BlockM : kMaxBlockM;
  std::vector<RowBlock> blocks;
  for (int64_t index = 0; index < batch; ++index) {
    const auto add = [&](int64_t matrix, int64_t row, int64_t end) {
      for (; row < end; row += block_m) blocks.push_back({index, matrix, row, std::min(block_m, end - row)});
    };
    const int32_t* bound = bounds + index * (groups + 1);
    for (int64_t group = 0; group < groups; ++group) add(first_matrices[index] + group, bound[group], bound[group + 1]);
    add(RowBlock::kNoMatrix, 0, bound[0]);
    add(RowBlock::kNoMatrix, bound[groups], m);
  }
  return blocks;
}

void Matmul::Run(const RowBlock& block, int64_t n_tile) const {
  const int64_t first_column = n_tile * kTileN;
  const int columns = std::min<int64_t>(kTileN, n - first_column);
  const auto results = [&](int64_t row) { return out + (block.batch * m + block.first_row + row) * n + first_column; };
  // A sum over nothing is zero, even under a row scale of NaN.
  if (block.matrix == RowBlock::kNoMatrix || first_k_tile(block.batch) == end_k_tile(block.batch)) {
    for (int64_t row = 0; row < block.rows; ++row) std::fill_n(results(row), columns, 0.f);
    return;
  }

  // Run the microkernel over the whole span of K.
  const int64_t x_row = (x_is_batched ? block.batch : 0) * m + block.first_row;
  const int64_t tile_row = block.matrix * n_tiles() + n_tile, weight_row = block.matrix * n + first_column;
  alignas(64) RowAccumulators accumulators[kMaxBlockM];
  std::memset(accumulators, 0, block.rows * sizeof(RowAccumulators));
  const PackedForm x_form = block.rows == 1 && row_info[x_row].has_digits ? PackedForm::kDigits : form();
  const MicrokernelArgs args{.format = format,
                             .tiles = tiles + tile_row * k_tiles * format.tile_bytes(),
                             .tile_bytes = format.tile_bytes(),
                             .float_scales = float_scales + weight_row * format.float_scales_per_row,
                             .n = columns,
                             .first_k_tile = first_k_tile(block.batch),
                             .end_k_tile = end_k_tile(block.batch),
                             .form = x_form,
                             .x = Packed(x_form, x_row),
                             .x_stride = padded_m(),
                             .m = block.rows,
                             .is_extreme = std::any_of(row_info + x_row, row_info + x_row + block.rows,
                                                       [](auto each) { return each.is_extreme; }),
                             .accumulators = accumulators};
  const auto microkernel = x_form == PackedForm::kF32
                               ? isa->matmul_f32
                               : (x_form == PackedForm::kBf16 ? isa->matmul_bf16 : isa->matmul_int8);
  microkernel(args);

  // Epilogue: add each column's two lanes, apply the scales of x's row and of the weight's column, and add the bias.
  const float* scales = row_scales + tile_row * kTileN;
  for (int64_t row = 0; row < block.rows; ++row) {
    float* to = results(row);
    const double scale = row_info[x_row + row].scale;
    for (int i = 0; i < columns; ++i)
      to[i] = (accumulators[row][2 * i] + accumulators[row][2 * i + 1]) * scale * scales[i];
    for (int i = 0; bias != nullptr && i < columns; ++i) to[i] += bias[weight_row + i];
  }
}

}  // namespace jbs::cpu
