// This header includes the kernels that every ISA compiles, each after those that it uses.
// clang-format off
#include "cc/cpu/kernels/decoders.h"
#include "cc/cpu/kernels/scales.h"
#include "cc/cpu/kernels/byte_decoders.h"
#include "cc/cpu/kernels/prefetch.h"
#include "cc/cpu/kernels/gemm_panels.h"
#include "cc/cpu/kernels/gemv_f32.h"
#include "cc/cpu/kernels/gemm_int8.h"
#include "cc/cpu/kernels/rows.h"
#include "cc/cpu/kernels/encoders.h"
#include "cc/cpu/kernels/attention.h"
// clang-format on
