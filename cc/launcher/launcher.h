// The one GPU handler: it launches whatever kernel its custom call carries.
// jax_blockscale/backends/cuda/launch.py writes the attributes and describes the calling convention.
#pragma once

#include "xla/ffi/api/ffi.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(JbsCudaInitialize);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JbsCudaExecute);
