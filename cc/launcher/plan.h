// This header reads the launch plan that a GPU custom call carries, for both launchers.
// jax_blockscale/backends/gpu/launch.py writes the plan. Exported programs store the attributes' names, so renaming one
// needs a new version of the FFI target.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace jbs {

namespace ffi = xla::ffi;

// A `Launch` describes one of a call's kernels. Its attributes' names end in the kernel's index: "name0", "cubin0" and
// so on.
struct Launch {
  std::string_view name, cubin, digest;  // `digest` is the key under which the loaded kernel is cached
  int64_t threads, shared_bytes;
  bool max_carveout;  // whether to ask for the largest shared-memory carve-out, at the expense of L1
  bool allows_pdl;    // whether PDL may start it before the call's previous kernel ends
  ffi::Span<const int64_t> grid, tensor_maps;
  ffi::Span<const int64_t> buffers;  // its pointer parameters, as indices into the call's operands and results
  ffi::Span<const int32_t> scalars;  // its last parameter, a struct of int32s

  // Reads the attributes of kernel number `index`. Returns false if any is missing or has the wrong type.
  bool Read(ffi::Dictionary attributes, size_t index) {
    const auto read = [&](const char* key, auto& member) {
      const auto value = attributes.get<std::decay_t<decltype(member)>>(key + std::to_string(index));
      if (value.has_value()) member = *value;
      return value.has_value();
    };
    return read("name", name) && read("cubin", cubin) && read("digest", digest) && read("threads", threads) &&
           read("shared_bytes", shared_bytes) && read("grid", grid) && read("tensor_maps", tensor_maps) &&
           read("makes_room", max_carveout) && read("can_overlap", allows_pdl) && read("buffers", buffers) &&
           read("scalars", scalars);
  }
};

inline ffi::Error Malformed() { return ffi::Error::InvalidArgument("malformed launch plan"); }

// Appends the addresses of the operands and then the results to `pointers`. Returns an error unless each buffer has the
// size in bytes that the kernels were planned for.
inline ffi::Error CollectBuffers(ffi::RemainingArgs operands, ffi::RemainingRets results,
                                 ffi::Span<const int64_t> planned, std::vector<void*>& pointers) {
  if (operands.size() + results.size() != planned.size()) {
    return ffi::Error::InvalidArgument("the kernel was planned for " + std::to_string(planned.size()) + " buffers");
  }
  for (size_t i = 0; i < planned.size(); ++i) {
    const ffi::AnyBuffer buffer =
        i < operands.size() ? *operands.get<ffi::AnyBuffer>(i) : **results.get<ffi::AnyBuffer>(i - operands.size());
    if (static_cast<int64_t>(buffer.size_bytes()) != planned[i]) {
      return ffi::Error::InvalidArgument("buffer " + std::to_string(i) + " has " + std::to_string(buffer.size_bytes()) +
                                         " bytes, but the kernel was planned for " + std::to_string(planned[i]));
    }
    pointers.push_back(buffer.untyped_data());
  }
  return ffi::Error::Success();
}

}  // namespace jbs
