// This file is the FFI handler that writes tokens into a bfloat16 leaf of a KV cache, which
// jax_blockscale/backends/cpu/write_tokens.py calls. Its result is meant to alias the leaf.
#include <algorithm>

#include "cc/cpu/ffi/handlers.h"
#include "cc/errors.h"

namespace jbs::cpu {

namespace ffi = xla::ffi;

namespace {

using Values = ffi::Buffer<ffi::BF16, 4>;
using Indices = ffi::Buffer<ffi::S32, 2>;

// `leaf` is [pages, heads, page size, channels], and `tokens` is [batch, T, heads, channels]. A token whose page or
// slot is not in the leaf is left out.
ffi::Error WriteTokens(Values leaf, Values tokens, Indices pages, Indices slots, ffi::Result<Values> written) {
  const auto shape = leaf.dimensions();
  const int64_t heads = shape[1], page_size = shape[2], channels = shape[3];
  const int64_t batch = pages.dimensions()[0], count = pages.dimensions()[1];
  JBS_RETURN_IF_ERROR(CheckShape("the result", written->dimensions(), {shape[0], heads, page_size, channels}));
  JBS_RETURN_IF_ERROR(CheckShape("tokens", tokens.dimensions(), {batch, count, heads, channels}));
  JBS_RETURN_IF_ERROR(CheckShape("slots", slots.dimensions(), {batch, count}));

  auto* out = written->typed_data();
  if (out != leaf.typed_data()) std::copy_n(leaf.typed_data(), leaf.element_count(), out);
  for (int64_t token = 0; token < batch * count; ++token) {
    const int64_t page = pages.typed_data()[token], slot = slots.typed_data()[token];
    if (page < 0 || page >= shape[0] || slot < 0 || slot >= page_size) continue;
    for (int64_t head = 0; head < heads; ++head) {
      std::copy_n(tokens.typed_data() + (token * heads + head) * channels, channels,
                  out + ((page * heads + head) * page_size + slot) * channels);
    }
  }
  return ffi::Error::Success();
}

auto Bind() { return ffi::Ffi::Bind().Arg<Values>().Arg<Values>().Arg<Indices>().Arg<Indices>().Ret<Values>(); }

}  // namespace
}  // namespace jbs::cpu

XLA_FFI_DEFINE_HANDLER_SYMBOL(JbsCpuWriteTokens, jbs::cpu::WriteTokens, jbs::cpu::Bind());
