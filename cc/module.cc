// This is the extension module, `_jax_blockscale`. It exports the FFI handlers, which jax_blockscale/backends/native.py
// registers with JAX, and lets Python read and set the CPU's ISA.
#include <nanobind/nanobind.h>

#include "cc/cpu/ffi/handlers.h"
#include "cc/cpu/isa.h"
#ifdef JBS_CUDA_LAUNCHER
#include "cc/launcher/launcher.h"
#endif

namespace nb = nanobind;

namespace {

nb::capsule Capsule(XLA_FFI_Handler* handler) { return nb::capsule(reinterpret_cast<void*>(handler)); }

}  // namespace

NB_MODULE(_jax_blockscale, module) {
  module.attr("ffi_version") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.attr("cpu_matmul") = Capsule(JbsCpuMatmul);
  module.attr("cpu_attention") = Capsule(JbsCpuAttention);
  module.attr("cpu_write_tokens") = Capsule(JbsCpuWriteTokens);
  module.attr("cpu_quantize") = Capsule(JbsCpuQuantize);
  module.attr("cpu_dequantize") = Capsule(JbsCpuDequantize);
  module.attr("cpu_to_tiles") = Capsule(JbsCpuRepackToPrepared);
  module.attr("cpu_from_tiles") = Capsule(JbsCpuRepackToPacked);
  nb::list isas;
  for (const jbs::cpu::Isa* isa : jbs::cpu::SupportedIsas()) isas.append(isa->name);
  module.attr("cpu_levels") = isas;
  module.def("cpu_level", [] { return jbs::cpu::ActiveIsa().name; });
  module.def("set_cpu_level", [](const char* name) { return jbs::cpu::SetIsa(name); });
#ifdef JBS_CUDA_LAUNCHER
  // A launcher has two FFI stages: "initialize" loads the kernels, and "execute" launches them.
  const auto stages = [](XLA_FFI_Handler* initialize, XLA_FFI_Handler* execute) {
    nb::dict stages;
    stages["initialize"] = Capsule(initialize);
    stages["execute"] = Capsule(execute);
    return stages;
  };
  module.attr("cuda_launcher") = stages(JbsCudaInitialize, JbsCudaExecute);
  module.attr("rocm_launcher") = stages(JbsRocmInitialize, JbsRocmExecute);
#else
  module.attr("cuda_launcher") = nb::none();
  module.attr("rocm_launcher") = nb::none();
#endif
}
