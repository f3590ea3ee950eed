// This file holds the FFI handlers that repack a weight between the packed layout (rows) and a prepared one (tiles).
// They know no layout: they apply the list of bit moves that jax_blockscale/array/bit_layouts.py passes as an
// attribute.
#include <vector>

#include "cc/cpu/ffi/handlers.h"
#include "cc/cpu/ffi/parallel.h"
#include "common/format/repack.cuh"

namespace jbs::cpu {
namespace {

namespace ffi = xla::ffi;

using Bytes = ffi::Buffer<ffi::U8>;
using Moves = ffi::Span<const uint32_t>;

constexpr int64_t kTaskTiles = 16;

// A `Move` means `result[to] |= rotate_left(source[origin], rotation) & mask`, on the 32-bit words of one row pair.
struct Move {
  uint32_t to, origin, rotation, mask;
};

template <bool kToPrepared>
ffi::Future Repack(ffi::ThreadPool& pool, const Bytes& data, const Bytes& scales, const Bytes& tiles, int words,
                   int interleaved, Moves fields) {
  const auto sizes = tiles.dimensions();
  if (sizes.size() < 3 || tiles.element_count() == 0)
    return FailedFuture(ffi::Error::InvalidArgument("there are no tiles"));
  const int64_t k_tiles = sizes[sizes.size() - 2], count = tiles.element_count() / sizes.back();
  const RowPairShape shape{words, int(sizes.back() / (2 * kTileRowPairs) - 2 * words), interleaved};

  const auto* first = reinterpret_cast<const Move*>(fields.begin());
  const std::vector<Move> moves(first, first + fields.size() / 4);
  const auto is_inside = [&](Move move) { return std::max(move.to, move.origin) < u32(words) && move.rotation < 32; };
  const bool is_known = (words == 16 || words == 24 || words == 32) && interleaved > 0 &&
                        kTileRowPairs % interleaved == 0 && shape.scale_bytes % 2 == 0 &&
                        std::all_of(moves.begin(), moves.end(), is_inside);
  if (!is_known || int64_t(data.element_count()) != count * kTileRowPairs * 4 * words ||
      int64_t(scales.element_count()) != count * kTileRowPairs * 2 * shape.scale_bytes) {
    return FailedFuture(ffi::Error::InvalidArgument("the rows, the tiles and the moves do not fit each other"));
  }

  const int64_t tasks = (count + kTaskTiles - 1) / kTaskTiles;
  const auto pointers = std::array{data.typed_data(), scales.typed_data(), tiles.typed_data()};
  return ParallelFor(pool, tasks, tasks, [=](int64_t task) {
    const int64_t end = std::min(count, (task + 1) * kTaskTiles) * kTileRowPairs;
    for (int64_t row_pair = task * kTaskTiles * kTileRowPairs; row_pair < end; ++row_pair) {
      const auto move_bits = [&](auto& from, auto& to) {
        for (const Move move : moves) {
          to[move.to / 4][move.to % 4] |=
              rotate_left(from[move.origin / 4][move.origin % 4], move.rotation) & move.mask;
        }
      };
      repack_row_pair<kToPrepared>(shape, k_tiles, row_pair, pointers[0], pointers[1], pointers[2], move_bits);
    }
  });
}

ffi::Future RepackToPrepared(ffi::ThreadPool pool, Bytes data, Bytes scales, ffi::Result<Bytes> tiles, int32_t words,
                             int32_t interleaved, Moves moves) {
  return Repack<true>(pool, data, scales, *tiles, words, interleaved, moves);
}

ffi::Future RepackToPacked(ffi::ThreadPool pool, Bytes tiles, ffi::Result<Bytes> data, ffi::Result<Bytes> scales,
                           int32_t words, int32_t interleaved, Moves moves) {
  return Repack<false>(pool, *data, *scales, tiles, words, interleaved, moves);
}

auto WithAttributes(auto binding) {
  return std::move(binding)
      .template Attr<int32_t>("words")
      .template Attr<int32_t>("interleaved")
      .template Attr<Moves>("moves");
}

auto BindRepackToPrepared() {
  return WithAttributes(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Bytes>().Arg<Bytes>().Ret<Bytes>());
}
auto BindRepackToPacked() {
  return WithAttributes(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Bytes>().Ret<Bytes>().Ret<Bytes>());
}

}  // namespace
}  // namespace jbs::cpu

XLA_FFI_DEFINE_HANDLER_SYMBOL(JbsCpuRepackToPrepared, jbs::cpu::RepackToPrepared, jbs::cpu::BindRepackToPrepared());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JbsCpuRepackToPacked, jbs::cpu::RepackToPacked, jbs::cpu::BindRepackToPacked());
