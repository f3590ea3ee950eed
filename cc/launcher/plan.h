// This header reads the launch plan that a GPU custom call carries, for both launchers.
// jax_blockscale/backends/gpu/launch.py writes the plan. Exported programs store the attributes' names, so renaming one
// needs a new version of the FFI target.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace jbs {

namespace ffi = xla::ffi;

// A `Binary` is one compiled kernel, which a call may launch many times. Its attributes' names end in its index:
// "name0", "image0" and so on.
struct Binary {
  std::string_view name, image, digest;  // `digest` is the key under which the loaded kernel is cached
  int64_t shared_bytes;
};

// A `Header` is one row of the "launches" attribute. Its counts say how much of "buffers", "tensor_maps" and "scalars"
// belongs to the launch.
struct Header {
  int64_t binary, threads, grid[3];
  int64_t max_carveout;  // whether to ask for the largest shared-memory carve-out, at the expense of L1
  int64_t uses_pdl;      // whether it may start before the call's previous kernel ends
  int64_t buffer_count, tensor_map_count, scalar_count;
};

struct Launch : Header {
  std::span<const int64_t> buffers;  // its pointer parameters, as indices into the call's operands and results
  std::span<const int64_t> tensor_maps;
  std::span<const int32_t> scalars;  // its last parameter, a struct of int32s
};

struct Plan {
  std::vector<Binary> binaries;
  std::vector<Launch> launches;

  // Returns false if any attribute is missing, or has the wrong type or size.
  bool Read(ffi::Dictionary attributes) {
    const auto read = [&](const std::string& key, auto& member) {
      const auto value = attributes.get<std::decay_t<decltype(member)>>(key);
      if (value.has_value()) member = *value;
      return value.has_value();
    };
    int64_t count;
    ffi::Span<const int64_t> headers, buffers, tensor_maps;
    ffi::Span<const int32_t> scalars;
    if (!read("binaries", count) || !read("launches", headers) || !read("buffers", buffers) ||
        !read("tensor_maps", tensor_maps) || !read("scalars", scalars)) {
      return false;
    }
    for (int64_t index = 0; index < count; ++index) {
      Binary& binary = binaries.emplace_back();
      const std::string suffix = std::to_string(index);
      if (!read("name" + suffix, binary.name) || !read("image" + suffix, binary.image) ||
          !read("digest" + suffix, binary.digest) || !read("shared_bytes" + suffix, binary.shared_bytes)) {
        return false;
      }
    }
    for (std::span<const int64_t> words; headers.size() > 0;) {
      if (!Take(headers, sizeof(Header) / sizeof(int64_t), words)) return false;
      Launch& launch = launches.emplace_back(Launch{*reinterpret_cast<const Header*>(words.data()), {}, {}, {}});
      if (static_cast<size_t>(launch.binary) >= binaries.size() ||
          !Take(buffers, launch.buffer_count, launch.buffers) ||
          !Take(tensor_maps, launch.tensor_map_count, launch.tensor_maps) ||
          !Take(scalars, launch.scalar_count, launch.scalars)) {
        return false;
      }
    }
    return true;
  }

 private:
  // Moves the first `count` elements of `rest` to `taken`. Returns false if there are too few.
  template <class T>
  static bool Take(ffi::Span<const T>& rest, size_t count, std::span<const T>& taken) {
    if (count > rest.size()) return false;
    taken = {rest.begin(), count};
    rest = {rest.begin() + count, rest.size() - count};
    return true;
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
