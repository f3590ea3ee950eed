// This header declares the CUDA driver's functions that the launcher calls. They are loaded at run time, so that the
// extension builds and imports on a machine with no driver.
#pragma once

#include <cuda.h>

#include <string_view>

#include "xla/ffi/api/ffi.h"

namespace jbs {

// cuda.h defines several of these names as macros for versioned symbols, such as `cuCtxPushCurrent_v2`.
#define JBS_DRIVER_FUNCTIONS(X) \
  X(cuCtxPopCurrent)            \
  X(cuCtxPushCurrent)           \
  X(cuFuncSetAttribute)         \
  X(cuGetErrorString)           \
  X(cuLaunchKernelEx)           \
  X(cuModuleGetFunction)        \
  X(cuModuleLoadData)           \
  X(cuStreamGetCtx)             \
  X(cuTensorMapEncodeTiled)

struct Driver {
#define JBS_DECLARE(name) decltype(&::name) name = nullptr;
  JBS_DRIVER_FUNCTIONS(JBS_DECLARE)
#undef JBS_DECLARE

  // Returns the process's driver, which the first call loads, or the reason why it cannot be loaded.
  static xla::ffi::ErrorOr<const Driver*> Get();

  // Converts a status to an error, whose message says that jax_blockscale could not do `action`.
  xla::ffi::Error Check(CUresult status, std::string_view action) const;
};

}  // namespace jbs
