// This is the producer for 16-bit keys and values in pages or in a ring. TMA copies them in boxes of rows, none of
// which crosses the end of a page. Each of the four warps copies a quarter of a tile, and each lane stands for one row.
//
// Slots outside the work tile's span may hold NaN. Among the keys that does no harm, since masking replaces a logit.
// But a masked value is still multiplied by zero, so a box of values that the span's edge cuts is copied row by row.
#pragma once

#include "sm90/attention/loaders.cuh"

namespace jbs::attention {

template <FlashConfig C, Features F, int kBoxRows>
struct PagedLoader {
  static constexpr int kWarps = 4, kWarpRows = C.keys / kWarps;
  static constexpr bool kAlignsTiles = true;
  static_assert(kWarpRows <= 32 && kWarpRows % kBoxRows == 0);

  const TensorMap &queries, &keys, &values;
  const TensorMap& value_rows;  // its box is a single row

  void start() const {
    queries.prefetch();
    keys.prefetch();
    values.prefetch();
  }

  __forceinline__ void load(auto& pipelines, const auto& problem, const WorkTile& work) const {
    in_order_of_use<C>(
        work,
        [&] {
          if (warp_index() % kWarps == 0) tma_load_queries(pipelines, queries, problem, work);
        },
        [&](int key) { copy<false>(pipelines.keys, keys, problem, work, key); },
        [&](int key) { copy<true>(pipelines.values, values, problem, work, key); });
  }

 private:
  // Fills this warp's rows of the next stage. What lies outside the span is read from before a page, and so is zeros.
  template <bool kAreValues>
  __forceinline__ void copy(auto& pipeline, const TensorMap& boxes, const auto& problem, const WorkTile& work,
                            int first_key) const {
    const int lane = threadIdx.x % 32, row = warp_index() % kWarps * kWarpRows + lane;
    const int key = first_key + row, box = key - lane % kBoxRows;
    const PageSlot at = problem.locate(work.sequence, work.span.nearest(key));
    const int head = work.head / F.gqa_group(), page = min(at.page, problem.sizes.pages - 1);
    const int slot = at.slot, box_slot = at.slot / kBoxRows * kBoxRows;
    const bool is_seen = max(box, work.span.start) < min(box + kBoxRows, work.span.end);
    const bool is_cut = kAreValues && is_seen && !work.span.covers(box, kBoxRows);

    pipeline.produce_by_lanes(sizeof(pipeline.stages.payloads[0]) / kWarps, [&](auto& tile, Barrier& barrier) {
      if (lane >= kWarpRows) return;
      if (is_cut) {
        tma_load_rows(tile, row, value_rows, head, work.span.has(key) ? slot : -1, page, barrier);
      } else if (key == box) {
        tma_load_rows(tile, row, boxes, head, is_seen ? box_slot : -kBoxRows, page, barrier);
      }
    });
  }
};

}  // namespace jbs::attention
