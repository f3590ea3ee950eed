// The CPU's FFI handlers, and what they have in common.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string>

#include "xla/ffi/api/ffi.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(JbsCpuMatmul);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JbsCpuAttention);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JbsCpuQuantize);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JbsCpuDequantize);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JbsCpuToTiles);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JbsCpuFromTiles);

namespace jbs::cpu {

inline xla::ffi::Error CheckShape(const std::string& name, xla::ffi::Span<const int64_t> shape,
                                  std::initializer_list<int64_t> needed) {
  if (std::equal(shape.begin(), shape.end(), needed.begin(), needed.end())) return xla::ffi::Error::Success();
  std::string sizes;
  for (const int64_t size : needed) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
  return xla::ffi::Error::InvalidArgument(name + " must have shape [" + sizes + "]");
}

inline xla::ffi::Future Refuse(const xla::ffi::Error& error) {
  xla::ffi::Promise refused;
  xla::ffi::Future future(refused);
  refused.SetError(error);
  return future;
}

}  // namespace jbs::cpu
