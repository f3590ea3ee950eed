// This header declares the CPU's FFI handlers, and the helpers that they share. A handler checks its buffers and
// attributes, describes the problem in a struct, and hands that struct's tasks to XLA's thread pool.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <string>

#include "cc/cpu/rows.h"
#include "xla/ffi/api/ffi.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(JbsCpuMatmul);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JbsCpuAttention);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JbsCpuWriteTokens);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JbsCpuQuantize);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JbsCpuDequantize);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JbsCpuRepackToPrepared);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JbsCpuRepackToPacked);

namespace jbs::cpu {

inline xla::ffi::Error CheckShape(const std::string& name, xla::ffi::Span<const int64_t> shape,
                                  std::initializer_list<int64_t> needed) {
  if (std::equal(shape.begin(), shape.end(), needed.begin(), needed.end())) return xla::ffi::Error::Success();
  std::string sizes;
  for (const int64_t size : needed) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
  return xla::ffi::Error::InvalidArgument(name + " must have shape [" + sizes + "]");
}

// Returns the encoding that `Encoding.fields` in jax_blockscale/formats.py lists, or one with `bits == 0` if the list
// is malformed.
inline Encoding EncodingOf(xla::ffi::Span<const int32_t> fields) {
  if (fields.size() != 6 || (fields[0] != 4 && fields[0] != 6 && fields[0] != 8)) return {};
  return {fields[0], fields[1], fields[2], fields[3], fields[4], fields[5] != 0};
}

inline std::optional<Dtype> DtypeOf(const xla::ffi::AnyBuffer& buffer) {
  if (buffer.element_type() == xla::ffi::BF16) return Dtype::kBfloat16;
  if (buffer.element_type() == xla::ffi::F16) return Dtype::kFloat16;
  if (buffer.element_type() == xla::ffi::F32) return Dtype::kFloat32;
  return std::nullopt;
}

// Returns an optional operand's data, or null if it is absent. Python passes an absent operand as an empty array.
template <class Buffer>
auto DataOrNull(const Buffer& buffer) {
  return buffer.element_count() == 0 ? nullptr : buffer.typed_data();
}

inline xla::ffi::Future FailedFuture(const xla::ffi::Error& error) {
  xla::ffi::Promise refused;
  xla::ffi::Future future(refused);
  refused.SetError(error);
  return future;
}

}  // namespace jbs::cpu
