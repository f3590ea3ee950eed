// The loader that decodes. It serves any format, pages and rings.
#pragma once

#include "sm90/attention/loaders.cuh"

namespace jbs::attention {

// Each warp decodes a quarter of a tile's rows, in two halves, and loads each while it decodes the one before.
template <Flash C, Features F, class Keys, class Values>
struct GatheringLoader {
  static constexpr int kWarps = 4;

  const TensorMap& queries;
  Keys keys;
  Values values;

  void start() const { queries.prefetch(); }

  __forceinline__ void load(auto& rings, const auto& problem, const Work& work) const {
    const auto place = [&](int tile) {
      return problem.place(work.sequence, work.span.nearest(tile + warp_row() + threadIdx.x % 32));
    };
    u32 rows = problem.key_row(place(work.last_tile), work.head / F.group());
    // Nothing need follow a late half: ptxas gives loads that are used nearby a wait of their own.
    const auto after = [&](const auto& half) { return rows + zero_after(half.runs[0], problem.sizes.batch); };
    Half<Keys> early_keys(keys, rows, 0);
#pragma unroll 1
    for (int tile = 0, key = work.last_tile; tile < work.tiles; ++tile, key -= C.keys) {
      const Place next = place(key - C.keys);
      Half<Values> early_values;
      rings.keys.write([&](auto& panels) __attribute__((always_inline)) {
        const Half<Keys> late(keys, after(early_keys), 1);
        early_keys.store(panels, warp_row(), 0);
        early_values = {values, rows, 0};
        late.store(panels, warp_row(), 1);
      });
      if (tile == 0 && warp_index() % kWarps == 0) {
        copy_panels(rings.queries, queries, work.head, work.first_query, work.sequence.index);
      }
      rings.values.write([&](auto& panels) __attribute__((always_inline)) {
        const Half<Values> late(values, after(early_values), 1);
        early_values.store(panels, warp_row(), 0);
        rows = problem.key_row(next, work.head / F.group());
        early_keys = {keys, rows, 0};
        late.store(panels, warp_row(), 1);
      });
    }
  }

 private:
  static constexpr int kWarpRows = C.keys / kWarps;
  template <class Rows>
  using Half = Gathered<Operand<Rows, typename Rows::Decoded, 1, true>, kWarpRows / 2, F.head_size>;

  static int warp_row() { return warpgroup_thread() / 32 * kWarpRows; }
};

}  // namespace jbs::attention
