#include "cc/cpu/handlers.h"
#include "cc/cpu/matmul.h"
#include "cc/cpu/parallel.h"
#include "cc/errors.h"

namespace jbs::cpu {
namespace {

namespace ffi = xla::ffi;

template <size_t kRank>
using Floats = ffi::Buffer<ffi::F32, kRank>;
template <size_t kRank>
using Integers = ffi::Buffer<ffi::S32, kRank>;
using Tiles = ffi::Buffer<ffi::U8, 4>;

// Below this many products a thread, waking it costs more than it saves.
constexpr int64_t kProductsPerThread = 1 << 17;

ffi::Error Check(const Matmul& m, const Floats<3>& x, const Tiles& tiles, const Floats<3>& float_scales,
                 const Floats<2>& row_scales, const Floats<1>& code_values, const Floats<1>& scale_values,
                 const Floats<2>& bias) {
  if (m.element_bits != 4 && m.element_bits != 6 && m.element_bits != 8) {
    return ffi::Error::InvalidArgument("element_bits must be 4, 6 or 8");
  }
  if (m.tile_scales != 0 && m.tile_scales != 2 && m.tile_scales != 4) {
    return ffi::Error::InvalidArgument("tile_scales must be 0, 2 or 4");
  }
  if (m.tiles_per_float_scale < 1) return ffi::Error::InvalidArgument("tiles_per_float_scale must be positive");
  const int64_t floats_per_row = m.tile_scales == 0 ? (m.k_tiles - 1) / m.tiles_per_float_scale + 1 : 0;
  JBS_RETURN_IF_ERROR(
      CheckShape("x", x.dimensions(), {m.x_is_batched ? m.batch : 1, m.tokens, m.k_tiles * kTileDepth}));
  JBS_RETURN_IF_ERROR(
      CheckShape("tiles", tiles.dimensions(), {m.matrices, m.channel_tiles(), m.k_tiles, m.tile_bytes()}));
  JBS_RETURN_IF_ERROR(CheckShape("float_scales", float_scales.dimensions(), {m.matrices, m.channels, floats_per_row}));
  JBS_RETURN_IF_ERROR(
      CheckShape("row_scales", row_scales.dimensions(), {m.matrices, m.channel_tiles() * kTileChannels}));
  JBS_RETURN_IF_ERROR(CheckShape("code_values", code_values.dimensions(), {1 << m.element_bits}));
  JBS_RETURN_IF_ERROR(CheckShape("scale_values", scale_values.dimensions(), {256}));
  return CheckShape("bias", bias.dimensions(), {m.matrices, m.channels});
}

ffi::Error CheckRuns(const Matmul& m, const Integers<2>& bounds, const Integers<1>& first_matrices) {
  JBS_RETURN_IF_ERROR(CheckShape("bounds", bounds.dimensions(), {m.batch, std::max<int64_t>(m.runs, 1) + 1}));
  JBS_RETURN_IF_ERROR(CheckShape("first_matrices", first_matrices.dimensions(), {m.batch}));
  for (int64_t index = 0; index < m.batch; ++index) {
    const int32_t *bound = m.bounds + index * (m.runs + 1), first = m.first_matrices[index];
    if (bound[0] < 0 || !std::is_sorted(bound, bound + m.runs + 1) || bound[m.runs] > m.tokens || first < 0 ||
        first + m.runs > m.matrices) {
      return ffi::Error::InvalidArgument("runs must lie in order within the tokens, and meet matrices that exist");
    }
  }
  return ffi::Error::Success();
}

ffi::Error CheckSpans(const Matmul& m, const Integers<2>& spans) {
  JBS_RETURN_IF_ERROR(CheckShape("spans", spans.dimensions(), {m.batch, 2}));
  for (int64_t index = 0; index < m.batch; ++index) {
    if (m.first_k_tile(index) < 0 || m.end_k_tile(index) < m.first_k_tile(index) || m.end_k_tile(index) > m.k_tiles) {
      return ffi::Error::InvalidArgument("spans must lie in order within the tiles of K");
    }
  }
  return ffi::Error::Success();
}

ffi::Future Execute(ffi::ThreadPool pool, Floats<3> x, Tiles tiles, Floats<3> float_scales, Floats<2> row_scales,
                    Floats<1> code_values, Floats<1> scale_values, Floats<2> bias, Integers<2> bounds,
                    Integers<1> first_matrices, Integers<2> spans, ffi::Result<Floats<3>> out, int32_t element_bits,
                    int32_t tile_scales, int64_t tiles_per_float_scale) {
  const Matmul matmul{.batch = out->dimensions()[0],
                      .matrices = tiles.dimensions()[0],
                      .runs = bounds.dimensions()[1] - 1,
                      .tokens = out->dimensions()[1],
                      .channels = out->dimensions()[2],
                      .k_tiles = tiles.dimensions()[2],
                      .x_is_batched = x.dimensions()[0] != 1,
                      .element_bits = element_bits,
                      .tile_scales = tile_scales,
                      .float_scales_per_row = float_scales.dimensions()[2],
                      .tiles_per_float_scale = tiles_per_float_scale,
                      .x = x.typed_data(),
                      .tiles = tiles.typed_data(),
                      .float_scales = float_scales.typed_data(),
                      .row_scales = row_scales.typed_data(),
                      .code_values = code_values.typed_data(),
                      .scale_values = scale_values.typed_data(),
                      .bias = bias.typed_data(),
                      .bounds = bounds.typed_data(),
                      .first_matrices = first_matrices.typed_data(),
                      .spans = spans.typed_data(),
                      .out = out->typed_data()};
  if (const ffi::Error error = Check(matmul, x, tiles, float_scales, row_scales, code_values, scale_values, bias);
      error.failure()) {
    return Refuse(error);
  }
  if (const ffi::Error error = CheckRuns(matmul, bounds, first_matrices); error.failure()) return Refuse(error);
  if (const ffi::Error error = CheckSpans(matmul, spans); error.failure()) return Refuse(error);

  const auto blocks = std::make_shared<const std::vector<TokenBlock>>(matmul.Blocks());
  const int64_t columns = matmul.channel_tiles();
  int64_t depth = 0;
  for (int64_t index = 0; index < matmul.batch; ++index) {
    depth += (matmul.end_k_tile(index) - matmul.first_k_tile(index)) * kTileDepth;
  }
  const int64_t products = matmul.tokens * matmul.channels * depth;
  return ParallelFor(pool, blocks->size() * columns, products / kProductsPerThread,
                     [=](int64_t task) { matmul.Run((*blocks)[task / columns], task % columns); });
}

auto Bind() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Arg<Floats<3>>()
      .Arg<Tiles>()
      .Arg<Floats<3>>()
      .Arg<Floats<2>>()
      .Arg<Floats<1>>()
      .Arg<Floats<1>>()
      .Arg<Floats<2>>()
      .Arg<Integers<2>>()
      .Arg<Integers<1>>()
      .Arg<Integers<2>>()
      .Ret<Floats<3>>()
      .Attr<int32_t>("element_bits")
      .Attr<int32_t>("tile_scales")
      .Attr<int64_t>("tiles_per_float_scale");
}

}  // namespace
}  // namespace jbs::cpu

XLA_FFI_DEFINE_HANDLER_SYMBOL(JbsCpuMatmul, jbs::cpu::Execute, jbs::cpu::Bind());
