// The GPU handlers, one for each platform: they launch whatever kernels their custom call carries.
// jax_blockscale/backends/gpu/launch.py writes the attributes and describes the calling convention.
#pragma once

#include "xla/ffi/api/ffi.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(JbsCudaInitialize);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JbsCudaExecute);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JbsRocmInitialize);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JbsRocmExecute);
