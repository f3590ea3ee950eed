// Every kernel, each header after those that it uses.
// clang-format off
#include "cc/cpu/kernels/decoders.h"
#include "cc/cpu/kernels/panels.h"
#include "cc/cpu/kernels/floats.h"
#include "cc/cpu/kernels/integers.h"
#include "cc/cpu/kernels/rows.h"
#include "cc/cpu/kernels/encoders.h"
#include "cc/cpu/kernels/attention.h"
// clang-format on
