// This header declares the GPU launchers, one for CUDA and one for ROCm. A launcher is an FFI handler that knows no
// kernel: it loads and launches whichever compiled kernels its custom call carries as attributes.
// jax_blockscale/backends/gpu/launch.py writes those attributes, and kernel.py beside it describes the calling
// convention.
#pragma once

#include "xla/ffi/api/ffi.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(JbsCudaInitialize);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JbsCudaExecute);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JbsRocmInitialize);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JbsRocmExecute);
