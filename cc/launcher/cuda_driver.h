// The CUDA driver, loaded at run time so that the extension builds and imports without one.
#pragma once

#include <cuda.h>

#include <string_view>

#include "xla/ffi/api/ffi.h"

namespace jbs {

// cuda.h renames several of these by macro, to the version that it declares.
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

  static xla::ffi::ErrorOr<const Driver*> Get();

  xla::ffi::Error Check(CUresult status, std::string_view action) const;
};

}  // namespace jbs
