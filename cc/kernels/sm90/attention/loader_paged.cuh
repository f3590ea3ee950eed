// The loader that decodes. It serves any format, pages and rings.
#pragma once

#include "sm90/attention/loaders.cuh"

namespace jbs::attention {

// Each warp decodes a quarter of a tile's rows, in two halves, and loads each while it decodes the one before.
template <FlashConfig C, Features F, class Keys, class Values>
struct PagedLoader {
  static constexpr int kWarps = 4;

  const TensorMap& queries;
  Keys keys;
  Values values;

  void start() const { queries.prefetch(); }

  __forceinline__ void load(auto& pipelines, const auto& problem, const WorkTile& work) const {
    const auto locate = [&](int tile) {
      return problem.locate(work.sequence, work.span.nearest(tile + warp_row() + threadIdx.x % 32));
    };
    u32 rows = problem.kv_row_index(locate(work.last_tile), work.head / F.gqa_group());
    // Nothing need follow a late half: ptxas gives loads that are used nearby a wait of their own.
    const auto after = [&](const auto& half) { return rows + zero_after(half.runs[0], problem.sizes.batch); };
    Half<Keys> early_keys(keys, rows, 0);
#pragma unroll 1
    for (int tile = 0, key = work.last_tile; tile < work.tiles; ++tile, key -= C.keys) {
      const PageSlot next = locate(key - C.keys);
      Half<Values> early_values;
      pipelines.keys.write([&](auto& smem_tile) __attribute__((always_inline)) {
        const Half<Keys> late(keys, after(early_keys), 1);
        early_keys.store(smem_tile, warp_row(), 0);
        early_values = {values, rows, 0};
        late.store(smem_tile, warp_row(), 1);
      });
      if (tile == 0 && warp_index() % kWarps == 0) {
        tma_load_tile(pipelines.queries, queries, work.head, work.first_query, work.sequence.index);
      }
      pipelines.values.write([&](auto& smem_tile) __attribute__((always_inline)) {
        const Half<Values> late(values, after(early_values), 1);
        early_values.store(smem_tile, warp_row(), 0);
        rows = problem.kv_row_index(next, work.head / F.gqa_group());
        early_keys = {keys, rows, 0};
        late.store(smem_tile, warp_row(), 1);
      });
    }
  }

 private:
  static constexpr int kWarpRows = C.keys / kWarps;
  template <class Reader>
  using Half = GatheredRows<Operand<Reader, typename Reader::Decoded, 1, true>, kWarpRows / 2, F.head_size>;

  static int warp_row() { return warpgroup_thread() / 32 * kWarpRows; }
};

}  // namespace jbs::attention
