// This file is the launcher for JAX's CUDA platform. Its initialize stage loads a call's cubins. Its execute stage
// encodes their TMA tensor maps, and launches the kernels in order on XLA's stream.
#include "cc/launcher/launcher.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "cc/errors.h"
#include "cc/launcher/cuda_driver.h"
#include "cc/launcher/plan.h"

namespace jbs {

namespace ffi = xla::ffi;

namespace {

constexpr int kMaxRank = 5;

// A `TensorMapPlan` is one row of the "tensor_maps" attribute. Dimensions are listed innermost first, and `start` and
// the strides are in bytes. TMA pads elements of 4 or 6 bits, so that each 16 take 16 bytes of shared memory.
struct TensorMapPlan {
  int64_t buffer, start, element_bits, rank, sizes[kMaxRank], strides[kMaxRank], box[kMaxRank];
};

// Runs `body(driver, context)` with the stream's context current, whichever thread calls it.
template <class Body>
ffi::Error InContext(CUstream stream, Body body) {
  const auto loaded = Driver::Get();
  if (loaded.has_error()) return loaded.error();
  const Driver& driver = **loaded;
  CUcontext context;
  JBS_RETURN_IF_ERROR(driver.Check(driver.cuStreamGetCtx(stream, &context), "find the stream's context"));
  JBS_RETURN_IF_ERROR(driver.Check(driver.cuCtxPushCurrent(context), "enter the stream's context"));
  const ffi::Error outcome = body(driver, context);
  driver.cuCtxPopCurrent(&context);
  return outcome;
}

// `LoadedKernels` caches the kernels of one CUDA context. They are never unloaded, because a captured CUDA graph may
// still refer to them.
class LoadedKernels {
 public:
  static LoadedKernels& Of(CUcontext context) {
    static std::mutex mutex;
    static auto& by_context = *new std::map<CUcontext, LoadedKernels>;
    const std::lock_guard lock(mutex);
    return by_context[context];
  }

  // Sets `function` to the binary's kernel, which it loads on first use.
  ffi::Error Find(const Driver& driver, const Binary& binary, CUfunction& function) {
    const std::lock_guard lock(mutex_);
    if (const auto found = by_digest_.find(binary.digest); found != by_digest_.end()) {
      function = found->second;
      return ffi::Error::Success();
    }
    CUmodule module;
    const std::string name(binary.name), image(binary.image);  // copied, as the attribute may be unaligned
    JBS_RETURN_IF_ERROR(driver.Check(driver.cuModuleLoadData(&module, image.data()), "load " + name + " on this GPU"));
    JBS_RETURN_IF_ERROR(driver.Check(driver.cuModuleGetFunction(&function, module, name.c_str()), "find " + name));
    JBS_RETURN_IF_ERROR(driver.Check(
        driver.cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, binary.shared_bytes),
        "reserve shared memory for " + name));
    by_digest_.emplace(binary.digest, function);
    return ffi::Error::Success();
  }

 private:
  // Each context has its own lock. Loading can wait for the device, which may be in a collective that waits for another
  // device to load a kernel.
  std::mutex mutex_;
  std::map<std::string, CUfunction, std::less<>> by_digest_;
};

// Encodes a tensor map. The swizzle spans one row of the box, which must therefore have 32, 64 or 128 bytes.
ffi::Error Encode(const Driver& driver, const TensorMapPlan& plan, const std::vector<void*>& pointers,
                  CUtensorMap& map) {
  static const std::map<int64_t, CUtensorMapDataType> kTypes = {{4, CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B},
                                                                {6, CU_TENSOR_MAP_DATA_TYPE_16U6_ALIGN16B},
                                                                {8, CU_TENSOR_MAP_DATA_TYPE_UINT8},
                                                                {16, CU_TENSOR_MAP_DATA_TYPE_UINT16},
                                                                {32, CU_TENSOR_MAP_DATA_TYPE_UINT32}};
  static const std::map<int64_t, CUtensorMapSwizzle> kSwizzles = {
      {32, CU_TENSOR_MAP_SWIZZLE_32B}, {64, CU_TENSOR_MAP_SWIZZLE_64B}, {128, CU_TENSOR_MAP_SWIZZLE_128B}};
  const auto type = kTypes.find(plan.element_bits);
  const auto swizzle = kSwizzles.find(plan.box[0] * std::max<int64_t>(plan.element_bits / 8, 1));
  if (static_cast<size_t>(plan.buffer) >= pointers.size() || type == kTypes.end() || swizzle == kSwizzles.end()) {
    return ffi::Error::InvalidArgument(
        "a tensor map needs a buffer, a known element type, and rows of 32 to 128 bytes");
  }
  cuuint64_t sizes[kMaxRank], strides[kMaxRank];
  cuuint32_t box[kMaxRank], steps[kMaxRank];
  for (int i = 0; i < kMaxRank; ++i) {
    sizes[i] = plan.sizes[i];
    strides[i] = plan.strides[i];
    box[i] = plan.box[i];
    steps[i] = 1;
  }
  void* start = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(pointers[plan.buffer]) + plan.start);
  // The driver takes no stride for the innermost dimension.
  return driver.Check(
      driver.cuTensorMapEncodeTiled(&map, type->second, plan.rank, start, sizes, strides + 1, box, steps,
                                    CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle->second, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
      "encode a tensor map");
}

// Returns a kernel's launch attributes. Under programmatic dependent launch (PDL), it may start while the previous one
// runs, and must itself wait for that one's results.
std::vector<CUlaunchAttribute> Attributes(const Launch& launch) {
  std::vector<CUlaunchAttribute> attributes;
  if (launch.uses_pdl) {
    attributes.emplace_back().id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes.back().value.programmaticStreamSerializationAllowed = 1;
  }
  // An SM can change its carve-out only while it is idle, so this kernel reserves the shared memory that the next will
  // need beside it.
  if (launch.max_carveout) {
    attributes.emplace_back().id = CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
    attributes.back().value.sharedMemCarveout = CU_SHAREDMEM_CARVEOUT_MAX_SHARED;
  }
  return attributes;
}

// Loads a call's kernels if need be, and runs `visit(driver, launch, binary, function)` on each launch.
template <class Visit>
ffi::Error ForEachLaunch(CUstream stream, ffi::Dictionary attributes, Visit visit) {
  Plan plan;
  if (!plan.Read(attributes)) return Malformed();
  return InContext(stream, [&](const Driver& driver, CUcontext context) {
    std::vector<CUfunction> functions;
    for (const Binary& binary : plan.binaries) {
      JBS_RETURN_IF_ERROR(LoadedKernels::Of(context).Find(driver, binary, functions.emplace_back()));
    }
    for (const Launch& launch : plan.launches) {
      JBS_RETURN_IF_ERROR(visit(driver, launch, plan.binaries[launch.binary], functions[launch.binary]));
    }
    return ffi::Error::Success();
  });
}

ffi::Error Start(const Driver& driver, const Launch& launch, const Binary& binary, CUfunction function,
                 const std::vector<void*>& buffers, CUstream stream) {
  constexpr size_t kPlanWords = sizeof(TensorMapPlan) / sizeof(int64_t);
  const auto exists = [&](size_t index) { return index < buffers.size(); };
  if (launch.tensor_maps.size() % kPlanWords != 0 ||
      !std::all_of(launch.buffers.begin(), launch.buffers.end(), exists)) {
    return Malformed();
  }

  // The kernel's parameters are its tensor maps if it has any, a pointer for each buffer, and its scalars.
  std::vector<void*> pointers, parameters;
  for (const int64_t index : launch.buffers) pointers.push_back(buffers[index]);

  std::vector<CUtensorMap> maps(launch.tensor_maps.size() / kPlanWords);
  const auto* plans = reinterpret_cast<const TensorMapPlan*>(launch.tensor_maps.data());
  for (size_t i = 0; i < maps.size(); ++i) JBS_RETURN_IF_ERROR(Encode(driver, plans[i], pointers, maps[i]));
  if (!maps.empty()) parameters.push_back(maps.data());
  for (void*& pointer : pointers) parameters.push_back(&pointer);
  parameters.push_back(const_cast<int32_t*>(launch.scalars.data()));

  std::vector<CUlaunchAttribute> attributes = Attributes(launch);
  CUlaunchConfig config{};
  config.gridDimX = launch.grid[0];
  config.gridDimY = launch.grid[1];
  config.gridDimZ = launch.grid[2];
  config.blockDimX = launch.threads;
  config.blockDimY = config.blockDimZ = 1;
  config.sharedMemBytes = binary.shared_bytes;
  config.hStream = stream;
  config.attrs = attributes.data();
  config.numAttrs = attributes.size();
  return driver.Check(driver.cuLaunchKernelEx(&config, function, parameters.data(), nullptr), "launch a kernel");
}

// Loads the kernels before execution. Loading synchronises the device, which must not happen during a graph capture or
// while a collective waits.
ffi::Error Initialize(CUstream stream, ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary attributes) {
  return ForEachLaunch(stream, attributes, [](const auto&...) { return ffi::Error::Success(); });
}

ffi::Error Execute(CUstream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  const auto planned = attributes.get<ffi::Span<const int64_t>>("buffer_bytes");
  if (planned.has_error()) return Malformed();
  std::vector<void*> buffers;
  JBS_RETURN_IF_ERROR(CollectBuffers(operands, results, *planned, buffers));
  return ForEachLaunch(stream, attributes,
                       [&](const Driver& driver, const Launch& launch, const Binary& binary, CUfunction function) {
                         return Start(driver, launch, binary, function, buffers, stream);
                       });
}

template <ffi::ExecutionStage kStage>
auto Bind() {
  return ffi::Ffi::Bind<kStage>().template Ctx<ffi::PlatformStream<CUstream>>().RemainingArgs().RemainingRets().Attrs();
}

}  // namespace
}  // namespace jbs

// XLA requires the same traits on every stage of a handler.
XLA_FFI_DEFINE_HANDLER_SYMBOL(JbsCudaInitialize, jbs::Initialize, jbs::Bind<xla::ffi::ExecutionStage::kInitialize>(),
                              {xla::ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(JbsCudaExecute, jbs::Execute, jbs::Bind<xla::ffi::ExecutionStage::kExecute>(),
                              {xla::ffi::Traits::kCmdBufferCompatible});
