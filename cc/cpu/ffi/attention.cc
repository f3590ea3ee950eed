// This file is the FFI handler for CPU attention, which jax_blockscale/backends/cpu/attention.py calls. `Attention` in
// cc/cpu/attention.h documents the buffers. An optional operand or attribute is empty when it is absent.
#include "cc/cpu/attention.h"
#include "cc/cpu/ffi/handlers.h"
#include "cc/cpu/ffi/parallel.h"
#include "cc/cpu/isa.h"
#include "cc/errors.h"

namespace jbs::cpu {

namespace ffi = xla::ffi;

namespace {

using Indices = ffi::Buffer<ffi::S32, 2>;
using Numbers = ffi::Span<const int32_t>;
using Floats = ffi::Buffer<ffi::F32>;

// Waking a thread for fewer multiplications than this costs more than it saves.
constexpr int64_t kMultipliesPerThread = 1 << 16;

// Checks the keys or the values, and describes them in `rows`. They are the three operands from `first` on: data,
// scales and tensor scales. `format` lists the block length, the scale type and the element's fields; for plain rows it
// has fewer than two entries.
ffi::Error Describe(ffi::RemainingArgs operands, size_t first, Numbers format, int64_t length, const Attention& a,
                    int64_t pages, Rows& rows) {
  const auto data = operands.get<ffi::AnyBuffer>(first), scales = operands.get<ffi::AnyBuffer>(first + 1);
  const auto tensor_scales = operands.get<Floats>(first + 2);
  if (!data || !scales || !tensor_scales) return ffi::Error::InvalidArgument("malformed rows");

  const size_t count = pages * a.kv_heads * a.page_size;
  const bool is_plain = format.size() < 2;
  rows = {.data = static_cast<const uint8_t*>(data->untyped_data()),
          .row_bytes = int64_t(data->size_bytes() / count),
          .dtype = DtypeOf(*data).value_or(Dtype::kFloat32),
          .element = is_plain ? Encoding{} : EncodingOf({format.begin() + 2, format.size() - 2}),
          .scale_type = ScaleType(is_plain ? 0 : format[1]),
          .scales = scales->untyped_data(),
          .block = is_plain ? 0 : format[0],
          .blocks = int64_t(scales->element_count() / count),
          .tensor_scales = DataOrNull(*tensor_scales)};
  const bool has_scales = scales->element_type() == (rows.scale_type == ScaleType::kFloat32 ? ffi::F32 : ffi::U8) &&
                          rows.blocks * rows.block >= length && (rows.blocks == 1 || rows.block % kSubblock == 0) &&
                          (rows.tensor_scales == nullptr || tensor_scales->element_count() == count);
  const int64_t codes = rows.element.bits == 6 ? round_up(length, 4) : length;
  const bool fits = is_plain ? rows.row_bytes >= length * BytesOf(rows.dtype)
                             : rows.element.bits != 0 && 8 * rows.row_bytes >= codes * rows.element.bits && has_scales;
  return fits ? ffi::Error::Success()
              : ffi::Error::InvalidArgument("keys or values are smaller than their format needs");
}

// Checks that the last axis of a bias, mask or sinks operand has `keys` entries or broadcasts, and describes it in
// `dense`.
template <class Buffer, class T>
ffi::Error Describe(const Buffer& buffer, int64_t keys, Dense<T>& dense) {
  dense.data = DataOrNull(buffer);
  std::copy_n(buffer.dimensions().begin(), 4, dense.sizes.begin());
  return dense.sizes[3] <= 1 || dense.sizes[3] == keys ? ffi::Error::Success()
                                                       : ffi::Error::InvalidArgument("a dense operand has other keys");
}

ffi::Error CheckRange(const std::string& name, const Indices& indices, int64_t end) {
  const auto is_outside = [&](int32_t index) { return index < 0 || index >= end; };
  return std::any_of(indices.typed_data(), indices.typed_data() + indices.element_count(), is_outside)
             ? ffi::Error::InvalidArgument(name + " must be below " + std::to_string(end))
             : ffi::Error::Success();
}

ffi::Future Attend(ffi::ThreadPool pool, ffi::Buffer<ffi::F32, 4> query, Indices pages, Indices slots, Indices starts,
                   Indices ends, Indices query_segments, Indices key_segments, ffi::Buffer<ffi::F32, 4> bias,
                   ffi::Buffer<ffi::F32, 4> sinks, ffi::Buffer<ffi::PRED, 4> mask, ffi::RemainingArgs rows,
                   ffi::ResultBuffer<ffi::F32, 4> out, ffi::ResultBuffer<ffi::F32, 3> log_sum_exp,
                   ffi::Span<const int64_t> store, Numbers key_format, Numbers value_format, float scale,
                   float soft_cap, bool is_head_major, bool rounds_probabilities) {
  Attention a;
  const auto describe = [&] {
    const auto shape = query.dimensions();
    if (store.size() < 3 || store.size() > 4 || std::min({store[0], store[1], store[2]}) < 1 ||
        shape[2] % store[1] != 0) {
      return ffi::Error::InvalidArgument(
          "store must be the pages, a divisor of the heads, the page size, and optionally whether the keys are latent");
    }
    a.batch = shape[0];
    a.queries = shape[1];
    a.heads = shape[2];
    a.key_dim = shape[3];
    a.keys = slots.dimensions()[1];
    a.value_dim = out->dimensions()[3];
    a.kv_heads = store[1];
    a.page_size = store[2];
    a.is_latent = store.size() == 4 && store[3] != 0;
    if (a.is_latent && a.value_dim > a.key_dim) return ffi::Error::InvalidArgument("latent values exceed their keys");
    a.scale = scale;
    a.soft_cap = soft_cap;
    a.is_head_major = is_head_major;
    a.rounds_probabilities = rounds_probabilities;
    a.query = query.typed_data();
    a.out = out->typed_data();
    a.log_sum_exp = log_sum_exp->typed_data();
    a.pages = pages.typed_data();
    a.slots = slots.typed_data();
    a.starts = starts.typed_data();
    a.ends = ends.typed_data();
    a.query_segments = DataOrNull(query_segments);
    a.key_segments = DataOrNull(key_segments);

    // The kernel trusts these shapes and indices, so check them here.
    JBS_RETURN_IF_ERROR(CheckShape("out", out->dimensions(), {a.batch, a.queries, a.heads, a.value_dim}));
    JBS_RETURN_IF_ERROR(CheckShape("log_sum_exp", log_sum_exp->dimensions(), {a.batch, a.queries, a.heads}));
    for (const Indices* each : {&pages, &slots, a.key_segments ? &key_segments : &slots}) {
      JBS_RETURN_IF_ERROR(CheckShape("what describes keys", each->dimensions(), {a.batch, a.keys}));
    }
    for (const Indices* each : {&starts, &ends, a.key_segments ? &query_segments : &ends}) {
      JBS_RETURN_IF_ERROR(CheckShape("what describes queries", each->dimensions(), {a.batch, a.queries}));
    }
    JBS_RETURN_IF_ERROR(CheckRange("pages", pages, store[0]));
    JBS_RETURN_IF_ERROR(CheckRange("slots", slots, a.page_size));
    JBS_RETURN_IF_ERROR(Describe(bias, a.keys, a.bias));
    JBS_RETURN_IF_ERROR(Describe(mask, a.keys, a.mask));
    JBS_RETURN_IF_ERROR(Describe(sinks, 1, a.sinks));
    JBS_RETURN_IF_ERROR(Describe(rows, 0, key_format, a.key_dim - a.shared_dim(), a, store[0], a.key));
    return Describe(rows, 3, value_format, a.value_dim, a, store[0], a.value);
  };
  if (const ffi::Error error = describe(); error.failure()) return FailedFuture(error);
  return ParallelFor(pool, a.tasks(), query.element_count() * a.keys / kMultipliesPerThread,
                     [a, attend = ActiveIsa().attend](int64_t task) { attend(a, task); });
}

auto Bind() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Arg<ffi::Buffer<ffi::F32, 4>>()
      .Arg<Indices>()
      .Arg<Indices>()
      .Arg<Indices>()
      .Arg<Indices>()
      .Arg<Indices>()
      .Arg<Indices>()
      .Arg<ffi::Buffer<ffi::F32, 4>>()
      .Arg<ffi::Buffer<ffi::F32, 4>>()
      .Arg<ffi::Buffer<ffi::PRED, 4>>()
      .RemainingArgs()
      .Ret<ffi::Buffer<ffi::F32, 4>>()
      .Ret<ffi::Buffer<ffi::F32, 3>>()
      .Attr<ffi::Span<const int64_t>>("store")
      .Attr<Numbers>("key_format")
      .Attr<Numbers>("value_format")
      .Attr<float>("scale")
      .Attr<float>("soft_cap")
      .Attr<bool>("is_head_major")
      .Attr<bool>("rounds_probabilities");
}

}  // namespace
}  // namespace jbs::cpu

XLA_FFI_DEFINE_HANDLER_SYMBOL(JbsCpuAttention, jbs::cpu::Attend, jbs::cpu::Bind());
