// This file stands in for libamdhip64. A code object is the path of a kernel that was built for the CPU, and a stream
// is its device's number.
#include <dlfcn.h>

#include <cstdint>
#include <mutex>
#include <stdexcept>
#include <string>

#include "units.h"

namespace {

// A `Loaded` is a module or a function, with the device that it was loaded on.
struct Loaded {
  int device;
  void* handle;
};

thread_local int current_device = 0;
thread_local std::string failure;

int fail(std::string reason) {
  failure = std::move(reason);
  return 1;
}

}  // namespace

extern "C" {

int modules_loaded = 0;

const char* hipGetErrorString(int) { return failure.c_str(); }
int hipGetDevice(int* device) {
  *device = current_device;
  return 0;
}
int hipSetDevice(int device) {
  current_device = device;
  return 0;
}
int hipStreamGetDevice(void* stream, int* device) {
  *device = intptr_t(stream);
  return 0;
}

int hipModuleLoadData(Loaded** module, const void* image) {
  void* library = dlopen(static_cast<const char*>(image), RTLD_NOW | RTLD_LOCAL);
  if (!library) return fail(dlerror());
  ++modules_loaded;
  *module = new Loaded{current_device, library};
  return 0;
}

int hipModuleGetFunction(Loaded** function, Loaded* module, const char* name) {
  void* kernel = dlsym(module->handle, (std::string(name) + "_descriptor").c_str());
  if (!kernel) return fail("named symbol not found");
  *function = new Loaded{module->device, kernel};
  return 0;
}

int hipModuleLaunchKernel(Loaded* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                          unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, void** parameters,
                          void** extra) {
  if (function->device != intptr_t(stream) || function->device != current_device) return fail("invalid device");
  if (grid_x == 0 || grid_y * grid_z * block_y * block_z != 1 || shared_bytes || extra) return fail("invalid argument");
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  try {
    simulator::run_grid(*static_cast<simulator::Kernel*>(function->handle), grid_x, block_x, parameters);
  } catch (const std::runtime_error& error) {
    return fail(error.what());
  }
  return 0;
}
}
