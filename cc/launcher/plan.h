// What a GPU's custom call carries. jax_blockscale/backends/gpu/launch.py writes it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace jbs {

namespace ffi = xla::ffi;

// One of a call's kernels. The names of its attributes end in its place in the order.
struct Launch {
  std::string_view name, cubin, digest;
  int64_t threads, shared_bytes;
  bool max_carveout, allows_pdl;
  ffi::Span<const int64_t> grid, tensor_maps;
  ffi::Span<const int64_t> buffers;  // which of the call's it takes
  ffi::Span<const int32_t> scalars;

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
