// This file is the launcher for JAX's ROCm platform. Its initialize stage loads a call's code objects, and its execute
// stage launches them in order. It declares the few HIP functions that it calls, so building it needs no ROCm.
#include <dlfcn.h>
#include <link.h>

#include <map>
#include <mutex>

#include "cc/errors.h"
#include "cc/launcher/launcher.h"
#include "cc/launcher/plan.h"

namespace jbs {
namespace {

using Stream = struct HipStream*;
using Module = struct HipModule*;
using Function = struct HipFunction*;

// `Hip` holds the HIP runtime's functions. An `int` result is a `hipError_t`, which is zero on success.
struct Hip {
  int (*hipGetDevice)(int*);
  int (*hipSetDevice)(int);
  int (*hipStreamGetDevice)(Stream, int*);
  int (*hipModuleLoadData)(Module*, const void* image);
  int (*hipModuleGetFunction)(Function*, Module, const char* name);
  int (*hipModuleLaunchKernel)(Function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                               unsigned block_y, unsigned block_z, unsigned shared_bytes, Stream, void** parameters,
                               void** extra);
  const char* (*hipGetErrorString)(int);

  ffi::Error Check(int status, std::string_view action) const {
    if (status == 0) return ffi::Error::Success();
    return ffi::Error::Internal("jax_blockscale could not " + std::string(action) + ": " + hipGetErrorString(status));
  }
};

// Returns the path of the HIP runtime that this process has loaded, or an empty string. The launcher must use JAX's own
// copy, whatever its version, because a stream means nothing to any other.
std::string LoadedRuntime() {
  std::string path;
  const auto visit = [](dl_phdr_info* library, size_t, void* path) -> int {
    const std::string_view name = library->dlpi_name;
    if (!name.substr(name.rfind('/') + 1).starts_with("libamdhip64")) return false;
    *static_cast<std::string*>(path) = name;
    return true;
  };
  dl_iterate_phdr(visit, &path);
  return path;
}

// Resolves HIP's functions. Returns an error message, or an empty string on success.
std::string Load(Hip& hip) {
  const std::string path = LoadedRuntime();
  if (path.empty()) return "this process has not loaded libamdhip64";
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) return dlerror();
#define JBS_RESOLVE(name)                                                 \
  hip.name = reinterpret_cast<decltype(hip.name)>(dlsym(library, #name)); \
  if (!hip.name) return path + " has no " #name;
  JBS_RESOLVE(hipGetDevice)
  JBS_RESOLVE(hipSetDevice)
  JBS_RESOLVE(hipStreamGetDevice)
  JBS_RESOLVE(hipModuleLoadData)
  JBS_RESOLVE(hipModuleGetFunction)
  JBS_RESOLVE(hipModuleLaunchKernel)
  JBS_RESOLVE(hipGetErrorString)
#undef JBS_RESOLVE
  return {};
}

// Runs `body(hip, device)` with the stream's device current, whichever thread calls it.
template <class Body>
ffi::Error OnDevice(Stream stream, Body body) {
  static Hip hip;
  static const std::string failure = Load(hip);
  if (!failure.empty()) return ffi::Error::Internal("jax_blockscale cannot use the HIP runtime: " + failure);
  int device, earlier;
  JBS_RETURN_IF_ERROR(hip.Check(hip.hipStreamGetDevice(stream, &device), "find the stream's device"));
  JBS_RETURN_IF_ERROR(hip.Check(hip.hipGetDevice(&earlier), "find the current device"));
  JBS_RETURN_IF_ERROR(hip.Check(hip.hipSetDevice(device), "select the stream's device"));
  const ffi::Error outcome = body(hip, device);
  hip.hipSetDevice(earlier);
  return outcome;
}

// `Modules` caches the kernels of one device. They are never unloaded, because one may still be running.
class Modules {
 public:
  static Modules& Of(int device) {
    static std::mutex mutex;
    static auto& by_device = *new std::map<int, Modules>;
    const std::lock_guard lock(mutex);
    return by_device[device];
  }

  // Sets `function` to the binary's kernel, which it loads on first use.
  ffi::Error Find(const Hip& hip, const Binary& binary, Function& function) {
    const std::lock_guard lock(mutex_);
    Loaded& loaded = by_digest_[std::string(binary.digest)];
    if (!loaded.function) {
      const std::string name(binary.name);
      Module module;
      loaded.image = binary.image;
      JBS_RETURN_IF_ERROR(
          hip.Check(hip.hipModuleLoadData(&module, loaded.image.data()), "load " + name + " on this GPU"));
      JBS_RETURN_IF_ERROR(hip.Check(hip.hipModuleGetFunction(&function, module, name.c_str()), "find " + name));
      loaded.function = function;
    }
    function = loaded.function;
    return ffi::Error::Success();
  }

 private:
  struct Loaded {
    std::string image;  // the code object, kept because HIP may hold pointers into it
    Function function = nullptr;
  };

  std::mutex mutex_;
  std::map<std::string, Loaded> by_digest_;
};

// Loads a call's kernels if need be, and runs `visit(hip, launch, binary, function)` on each launch.
template <class Visit>
ffi::Error ForEachLaunch(Stream stream, ffi::Dictionary attributes, Visit visit) {
  Plan plan;
  if (!plan.Read(attributes)) return Malformed();
  return OnDevice(stream, [&](const Hip& hip, int device) {
    for (const Launch& launch : plan.launches) {
      if (!launch.tensor_maps.empty()) return Malformed();
      const Binary& binary = plan.binaries[launch.binary];
      Function function;
      JBS_RETURN_IF_ERROR(Modules::Of(device).Find(hip, binary, function));
      JBS_RETURN_IF_ERROR(visit(hip, launch, binary, function));
    }
    return ffi::Error::Success();
  });
}

// Loads the kernels before execution. Loading may wait for the device, which must not happen while a collective waits.
ffi::Error Initialize(Stream stream, ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary attributes) {
  return ForEachLaunch(stream, attributes, [](const auto&...) { return ffi::Error::Success(); });
}

ffi::Error Execute(Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes) {
  const auto planned = attributes.get<ffi::Span<const int64_t>>("buffer_bytes");
  if (planned.has_error()) return Malformed();
  std::vector<void*> buffers;
  JBS_RETURN_IF_ERROR(CollectBuffers(operands, results, *planned, buffers));
  return ForEachLaunch(
      stream, attributes, [&](const Hip& hip, const Launch& launch, const Binary& binary, Function function) {
        std::vector<void*> parameters;
        for (const size_t index : launch.buffers) {
          if (index >= buffers.size()) return Malformed();
          parameters.push_back(&buffers[index]);
        }
        parameters.push_back(const_cast<int32_t*>(launch.scalars.data()));
        return hip.Check(
            hip.hipModuleLaunchKernel(function, launch.grid[0], launch.grid[1], launch.grid[2], launch.threads, 1, 1,
                                      binary.shared_bytes, stream, parameters.data(), nullptr),
            "launch " + std::string(binary.name));
      });
}

template <ffi::ExecutionStage kStage>
auto Bind() {
  return ffi::Ffi::Bind<kStage>().template Ctx<ffi::PlatformStream<Stream>>().RemainingArgs().RemainingRets().Attrs();
}

}  // namespace
}  // namespace jbs

// These handlers do not claim to be compatible with command buffers. Only a run on the GPU could show that HIP captures
// these launches.
XLA_FFI_DEFINE_HANDLER_SYMBOL(JbsRocmInitialize, jbs::Initialize, jbs::Bind<xla::ffi::ExecutionStage::kInitialize>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JbsRocmExecute, jbs::Execute, jbs::Bind<xla::ffi::ExecutionStage::kExecute>());
