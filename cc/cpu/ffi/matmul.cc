// This file is the FFI handler for the CPU matmul, which jax_blockscale/backends/cpu/backend.py calls. `Matmul` in
// cc/cpu/matmul.h documents the buffers.
#include <thread>

#include "cc/cpu/ffi/handlers.h"
#include "cc/cpu/ffi/parallel.h"
#include "cc/cpu/matmul.h"
#include "cc/errors.h"

namespace jbs::cpu {
namespace {

namespace ffi = xla::ffi;

template <size_t kRank>
using Floats = ffi::Buffer<ffi::F32, kRank>;
template <size_t kRank>
using Integers = ffi::Buffer<ffi::S32, kRank>;
template <size_t kRank>
using Bytes = ffi::Buffer<ffi::U8, kRank>;

// Waking a thread for fewer multiplications than this costs more than it saves.
constexpr int64_t kMultipliesPerThread = 1 << 17;

// Returns an attribute, or `otherwise` if the call has none of this name and type.
template <class T>
T Attribute(const ffi::Dictionary& attributes, std::string_view name, T otherwise = {}) {
  if (!attributes.contains(name)) return otherwise;  // which spares `get` the writing of an error message
  const ffi::ErrorOr<T> found = attributes.get<T>(name);
  return found.has_value() ? *found : otherwise;
}

// Only a call with an integer weight has the last two attributes. `CheckFormats` refuses one that lacks any other.
WeightFormat FormatOf(const ffi::Dictionary& attributes, int64_t float_scales_per_row) {
  return {.element = EncodingOf(Attribute<ffi::Span<const int32_t>>(attributes, "encoding")),
          .scale_type = ScaleType(Attribute<int32_t>(attributes, "scale", -1)),
          .float_scales_per_row = float_scales_per_row,
          .tiles_per_float_scale = Attribute<int64_t>(attributes, "tiles_per_float_scale"),
          .sides_share_scale = Attribute<bool>(attributes, "sides_share_scale"),
          .has_zero_points = Attribute<bool>(attributes, "has_zero_points")};
}

ffi::Error CheckFormats(const Matmul& matmul, const ffi::AnyBuffer& x, const Bytes<3>& x_scales) {
  const WeightFormat& format = matmul.format;
  const int bits = format.element.bits;
  const bool has_decoder = format.is_integer()
                               ? bits == 4 || (bits == 8 && !format.has_zero_points)
                               : bits != 0 && unsigned(format.scale_type) <= 2 && !format.has_zero_points;
  if (!has_decoder || format.tiles_per_float_scale < 1) {
    return ffi::Error::InvalidArgument("the attributes describe no format");
  }
  if (matmul.x_scales == nullptr) {
    return DtypeOf(x) ? ffi::Error::Success() : ffi::Error::InvalidArgument("x must be bfloat16, float16 or float32");
  }
  if (x.element_type() != ffi::U8 || matmul.k % kSideK != 0 || !format.has_int8_kernel()) {
    return ffi::Error::InvalidArgument("x_scales go with whole blocks of mxint8 codes, and a weight of four bits");
  }
  return CheckShape("x_scales", x_scales.dimensions(), {x.dimensions()[0], matmul.m, matmul.k / kSideK});
}

ffi::Error CheckShapes(const Matmul& matmul, const ffi::AnyBuffer& x, const Bytes<4>& tiles,
                       const Floats<3>& float_scales, const Floats<2>& row_scales, const Floats<2>& bias) {
  const bool has_floats = matmul.format.scale_type == ScaleType::kFloat32;
  const int64_t floats_per_row = has_floats ? (matmul.k_tiles - 1) / matmul.format.tiles_per_float_scale + 1 : 0;
  JBS_RETURN_IF_ERROR(
      CheckShape("x", x.dimensions(),
                 {matmul.x_is_batched ? matmul.batch : 1, matmul.m, std::min(matmul.k, matmul.k_tiles * kTileK)}));
  JBS_RETURN_IF_ERROR(CheckShape("tiles", tiles.dimensions(),
                                 {matmul.matrices, matmul.n_tiles(), matmul.k_tiles, matmul.format.tile_bytes()}));
  JBS_RETURN_IF_ERROR(
      CheckShape("float_scales", float_scales.dimensions(), {matmul.matrices, matmul.n, floats_per_row}));
  JBS_RETURN_IF_ERROR(CheckShape("row_scales", row_scales.dimensions(), {matmul.matrices, matmul.n_tiles() * kTileN}));
  return matmul.bias ? CheckShape("bias", bias.dimensions(), {matmul.matrices, matmul.n}) : ffi::Error::Success();
}

ffi::Error CheckGroups(const Matmul& matmul, const Integers<2>& bounds, const Integers<1>& first_matrices) {
  JBS_RETURN_IF_ERROR(
      CheckShape("bounds", bounds.dimensions(), {matmul.batch, std::max<int64_t>(matmul.groups, 1) + 1}));
  JBS_RETURN_IF_ERROR(CheckShape("first_matrices", first_matrices.dimensions(), {matmul.batch}));
  for (int64_t index = 0; index < matmul.batch; ++index) {
    const int32_t *bound = matmul.bounds + index * (matmul.groups + 1), first = matmul.first_matrices[index];
    if (bound[0] < 0 || !std::is_sorted(bound, bound + matmul.groups + 1) || bound[matmul.groups] > matmul.m ||
        first < 0 || first + matmul.groups > matmul.matrices) {
      return ffi::Error::InvalidArgument("groups must lie in order within M, and use matrices that exist");
    }
  }
  return ffi::Error::Success();
}

ffi::Error CheckSpans(const Matmul& matmul, const Integers<2>& spans) {
  JBS_RETURN_IF_ERROR(CheckShape("spans", spans.dimensions(), {matmul.batch, 2}));
  for (int64_t index = 0; index < matmul.batch; ++index) {
    if (matmul.first_k_tile(index) < 0 || matmul.end_k_tile(index) < matmul.first_k_tile(index) ||
        matmul.end_k_tile(index) > matmul.k_tiles) {
      return ffi::Error::InvalidArgument("spans must lie in order within the tiles of K");
    }
  }
  return ffi::Error::Success();
}

struct alignas(64) CacheLine {
  uint8_t bytes[64];
};

// A `Job` is the state that the threads of one call share. Its first tasks pack x, and the rest multiply.
struct Job {
  explicit Job(const Matmul& planned)
      : matmul(planned),
        blocks(matmul.Blocks()),
        packed(new CacheLine[(matmul.packed_bytes() + sizeof(CacheLine) - 1) / sizeof(CacheLine)]),
        row_info(matmul.x_rows()) {
    matmul.packed = reinterpret_cast<uint8_t*>(packed.get());
    matmul.row_info = row_info.data();
  }

  int64_t packing_tasks() const { return (matmul.x_rows() + kPackedRows - 1) / kPackedRows; }
  int64_t tasks() const { return packing_tasks() + blocks.size() * matmul.n_tiles(); }

  // A multiplying task spins until all packing has finished. That cannot deadlock: tasks start in order, so every
  // packing task is already running.
  void Run(int64_t task) {
    if (task < packing_tasks()) {
      const int64_t end = std::min((task + 1) * kPackedRows, matmul.x_rows());
      for (int64_t row = task * kPackedRows; row < end; ++row) matmul.Pack(row);
      finished.fetch_add(1, std::memory_order_release);
      return;
    }
    while (finished.load(std::memory_order_acquire) < packing_tasks()) std::this_thread::yield();
    task -= packing_tasks();
    matmul.Run(blocks[task / matmul.n_tiles()], task % matmul.n_tiles());
  }

  static constexpr int64_t kPackedRows = 4;
  Matmul matmul;
  std::vector<RowBlock> blocks;
  std::unique_ptr<CacheLine[]> packed;
  std::vector<RowInfo> row_info;
  std::atomic<int64_t> finished = 0;  // the number of packing tasks that have finished
};

ffi::Future Execute(ffi::ThreadPool pool, ffi::AnyBuffer x, Bytes<3> x_scales, Bytes<4> tiles, Floats<3> float_scales,
                    Floats<2> row_scales, Floats<2> bias, Integers<2> bounds, Integers<1> first_matrices,
                    Integers<2> spans, ffi::Result<Floats<3>> out, ffi::Dictionary attributes) {
  if (x.dimensions().size() != 3) return FailedFuture(ffi::Error::InvalidArgument("x must have three axes"));
  const Matmul matmul{.isa = &ActiveIsa(),
                      .batch = out->dimensions()[0],
                      .matrices = tiles.dimensions()[0],
                      .groups = bounds.dimensions()[1] - 1,
                      .m = out->dimensions()[1],
                      .k = x.dimensions()[2],
                      .n = out->dimensions()[2],
                      .k_tiles = tiles.dimensions()[2],
                      .x_is_batched = x.dimensions()[0] != 1,
                      .format = FormatOf(attributes, float_scales.dimensions()[2]),
                      .x = x.untyped_data(),
                      .dtype = DtypeOf(x).value_or(Dtype::kFloat32),
                      .x_scales = DataOrNull(x_scales),
                      .tiles = tiles.typed_data(),
                      .float_scales = float_scales.typed_data(),
                      .row_scales = row_scales.typed_data(),
                      .bias = DataOrNull(bias),
                      .bounds = bounds.typed_data(),
                      .first_matrices = first_matrices.typed_data(),
                      .spans = spans.typed_data(),
                      .out = out->typed_data(),
                      .may_round_weight = Attribute<bool>(attributes, "may_round_weight")};
  const auto check = [&] {
    JBS_RETURN_IF_ERROR(CheckFormats(matmul, x, x_scales));
    JBS_RETURN_IF_ERROR(CheckShapes(matmul, x, tiles, float_scales, row_scales, bias));
    JBS_RETURN_IF_ERROR(CheckGroups(matmul, bounds, first_matrices));
    return CheckSpans(matmul, spans);
  };
  if (const ffi::Error error = check(); error.failure()) return FailedFuture(error);

  int64_t total_k = 0;
  for (int64_t index = 0; index < matmul.batch; ++index) {
    total_k += (matmul.end_k_tile(index) - matmul.first_k_tile(index)) * kTileK;
  }
  const auto job = std::make_shared<Job>(matmul);
  return ParallelFor(pool, job->tasks(), matmul.m * matmul.n * total_k / kMultipliesPerThread,
                     [job](int64_t task) { job->Run(task); });
}

auto Bind() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Arg<ffi::AnyBuffer>()
      .Arg<Bytes<3>>()
      .Arg<Bytes<4>>()
      .Arg<Floats<3>>()
      .Arg<Floats<2>>()
      .Arg<Floats<2>>()
      .Arg<Integers<2>>()
      .Arg<Integers<1>>()
      .Arg<Integers<2>>()
      .Ret<Floats<3>>()
      .Attrs();
}

}  // namespace
}  // namespace jbs::cpu

XLA_FFI_DEFINE_HANDLER_SYMBOL(JbsCpuMatmul, jbs::cpu::Execute, jbs::cpu::Bind());
