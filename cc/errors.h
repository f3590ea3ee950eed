#pragma once

#include "xla/ffi/api/ffi.h"

#define JBS_RETURN_IF_ERROR(expression)                                      \
  do {                                                                       \
    if (xla::ffi::Error error = (expression); error.failure()) return error; \
  } while (false)
