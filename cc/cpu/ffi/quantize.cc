// This file holds the FFI handlers for quantize and dequantize, which jax_blockscale/backends/cpu/backend.py calls.
// `QuantizeProblem` in cc/cpu/quantize.h documents the buffers.
#include "cc/cpu/quantize.h"
#include "cc/cpu/ffi/handlers.h"
#include "cc/cpu/ffi/parallel.h"
#include "cc/errors.h"

namespace jbs::cpu {

namespace ffi = xla::ffi;

// A `Format` is the decoded "format" attribute.
struct Format {
  int32_t scale;  // a `ScaleType`
  int64_t block, block_rows;
  bool is_transposed;
};

}  // namespace jbs::cpu

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jbs::cpu::Format, StructMember<int32_t>("scale"), StructMember<int64_t>("block"),
                                      StructMember<int64_t>("block_rows"), StructMember<bool>("is_transposed"));

namespace jbs::cpu {
namespace {

using Fields = ffi::Span<const int32_t>;
using Codes = ffi::Buffer<ffi::U8, 3>;
using TensorScales = ffi::Buffer<ffi::F32>;
using Seeds = ffi::Buffer<ffi::U32>;

// Waking a thread for fewer values than this costs more than it saves.
constexpr int64_t kValuesPerThread = 1 << 13;

// Checks the attributes and buffers, and fills in `problem` from them.
ffi::Error Describe(const Format& format, Fields encoding, ffi::AnyBuffer plain, const Codes& data,
                    ffi::AnyBuffer scales, const TensorScales& tensor_scales, QuantizeProblem& problem) {
  if (plain.dimensions().size() != 3 || !DtypeOf(plain)) {
    return ffi::Error::InvalidArgument("the plain array must be bfloat16, float16 or float32, with three axes");
  }
  const ScaleType scale_type = ScaleType(format.scale);
  const int bits = EncodingOf(encoding).bits;
  const bool is_square = scale_type == ScaleType::kE4m3 && format.block_rows == 16;
  const bool is_row = format.block > 0 && format.block == plain.dimensions()[format.is_transposed ? 1 : 2];
  const bool is_known =
      scale_type == ScaleType::kFloat32
          ? bits == 8 && (format.block == 128 || is_row) && (format.block_rows == 1 || format.block_rows == 128)
          : bits != 0 && (format.block_rows == 1 || is_square) &&
                format.block == (scale_type == ScaleType::kE8m0 ? 32 : 16);
  if (!is_known || scales.element_type() != (scale_type == ScaleType::kFloat32 ? ffi::F32 : ffi::U8)) {
    return ffi::Error::InvalidArgument("the attributes and the scales' type describe no format");
  }

  problem = {.element = EncodingOf(encoding),
             .scale_type = scale_type,
             .block = format.block,
             .block_rows = format.block_rows,
             .dtype = *DtypeOf(plain),
             .batch = plain.dimensions()[0],
             .rows = plain.dimensions()[format.is_transposed ? 2 : 1],
             .length = plain.dimensions()[format.is_transposed ? 1 : 2],
             .is_transposed = format.is_transposed,
             .plain = plain.untyped_data(),
             .data = data.typed_data(),
             .scales = scales.untyped_data(),
             .tensor_scales = tensor_scales.typed_data()};
  JBS_RETURN_IF_ERROR(CheckShape("data", data.dimensions(), {problem.batch, problem.rows, problem.row_bytes()}));
  JBS_RETURN_IF_ERROR(
      CheckShape("scales", scales.dimensions(), {problem.batch, problem.scale_rows(), problem.blocks()}));
  if (scale_type != ScaleType::kE4m3) return ffi::Error::Success();
  return CheckShape("tensor_scales", tensor_scales.dimensions(), {problem.batch, problem.rows});
}

ffi::Future Quantize(ffi::ThreadPool pool, ffi::AnyBuffer plain, TensorScales tensor_scales, Seeds seeds,
                     ffi::Result<Codes> data, ffi::Result<ffi::AnyBuffer> scales, Format format, Fields encoding,
                     int32_t rule) {
  QuantizeProblem problem;
  const uint32_t* given = DataOrNull(seeds);
  ffi::Error error = Describe(format, encoding, plain, *data, *scales, tensor_scales, problem);
  if (error.success() && given != nullptr)
    error = CheckShape("seeds", seeds.dimensions(), {problem.batch, problem.rows, 2});
  if (error.failure()) return FailedFuture(error);
  return ParallelFor(pool, problem.tasks(), plain.element_count() / kValuesPerThread,
                     [=](int64_t task) { problem.Quantize(task, rule, given); });
}

ffi::Future Dequantize(ffi::ThreadPool pool, Codes data, ffi::AnyBuffer scales, TensorScales tensor_scales,
                       ffi::Result<ffi::AnyBuffer> plain, Format format, Fields encoding, float limit) {
  QuantizeProblem problem;
  if (const ffi::Error error = Describe(format, encoding, *plain, data, scales, tensor_scales, problem);
      error.failure()) {
    return FailedFuture(error);
  }
  return ParallelFor(pool, problem.tasks(), plain->element_count() / kValuesPerThread,
                     [=](int64_t task) { problem.Dequantize(task, limit); });
}

auto BindQuantize() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Arg<ffi::AnyBuffer>()
      .Arg<TensorScales>()
      .Arg<Seeds>()
      .Ret<Codes>()
      .Ret<ffi::AnyBuffer>()
      .Attr<Format>("format")
      .Attr<Fields>("encoding")
      .Attr<int32_t>("rule");
}

auto BindDequantize() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Arg<Codes>()
      .Arg<ffi::AnyBuffer>()
      .Arg<TensorScales>()
      .Ret<ffi::AnyBuffer>()
      .Attr<Format>("format")
      .Attr<Fields>("encoding")
      .Attr<float>("limit");
}

}  // namespace
}  // namespace jbs::cpu

XLA_FFI_DEFINE_HANDLER_SYMBOL(JbsCpuQuantize, jbs::cpu::Quantize, jbs::cpu::BindQuantize());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JbsCpuDequantize, jbs::cpu::Dequantize, jbs::cpu::BindDequantize());
