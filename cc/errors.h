// This header defines the macro with which the FFI handlers pass an error up to their caller.
#pragma once

#include "xla/ffi/api/ffi.h"

#define JBS_RETURN_IF_ERROR(expression)                                      \
  do {                                                                       \
    if (xla::ffi::Error error = (expression); error.failure()) return error; \
  } while (false)
