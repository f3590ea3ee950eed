// This file loads the CUDA driver with `dlopen`.
#include "cc/launcher/cuda_driver.h"

#include <dlfcn.h>

#include <string>

namespace jbs {

namespace ffi = xla::ffi;

namespace {

// Quoting through a second macro expands a name first, so that `dlsym` gets the versioned symbol.
#define JBS_QUOTE(name) #name

// Resolves the driver's functions. Returns an error message, or an empty string on success.
std::string Load(Driver& driver) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) return dlerror();
#define JBS_RESOLVE(name)                                                                 \
  driver.name = reinterpret_cast<decltype(driver.name)>(dlsym(library, JBS_QUOTE(name))); \
  if (!driver.name) return "it has no " JBS_QUOTE(name) ", so it is too old";
  JBS_DRIVER_FUNCTIONS(JBS_RESOLVE)
#undef JBS_RESOLVE
  return {};
}

}  // namespace

ffi::ErrorOr<const Driver*> Driver::Get() {
  static Driver driver;
  static const std::string failure = Load(driver);
  if (!failure.empty()) return ffi::Unexpected(ffi::Error::Internal("cannot load the CUDA driver: " + failure));
  return &driver;
}

ffi::Error Driver::Check(CUresult status, std::string_view action) const {
  if (status == CUDA_SUCCESS) return ffi::Error::Success();
  const char* reason = nullptr;
  cuGetErrorString(status, &reason);
  return ffi::Error::Internal("jax_blockscale could not " + std::string(action) + ": " +
                              (reason ? reason : "CUDA error " + std::to_string(status)));
}

}  // namespace jbs
