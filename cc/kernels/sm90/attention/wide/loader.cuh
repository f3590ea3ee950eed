// This is the producer of Hopper's kernel for wide heads. Each of its four warps fills a quarter of every tile's rows.
// It looks up each row by itself, and so serves any format, page size and ring.
#pragma once

#include "common/attention/wide/work.cuh"
#include "common/pipeline/tma_pipeline.cuh"
#include "sm90/attention/wide/rows.cuh"

namespace jbs::attention {

template <Features F, class Queries, class Keys, class Values>
struct WideLoader {
  // Each warp arrives at a stage's barrier for its stores, and each thread for its copies.
  static constexpr int kArrivals = 4 + kWarpgroupThreads;

  Queries queries;
  Keys keys;
  Values values;

  // Loads a work's queries, and its tiles in order. A latent tile is a whole key, and others are keys and then values.
  __forceinline__ void load(auto& query_pipeline, auto& tile_pipeline, const auto& work) const {
    const int own_row = wide_warp_row() + threadIdx.x % kWideWarpRows;
    const Span span = work.chunk.keys;
    PageSlot next = work.locate(span.start + own_row);
    fill(query_pipeline, WideRows<Queries, F.head_size>(queries, work.query_row_index(own_row)));
#pragma unroll 1
    for (int first = span.start; first < span.end; first += kWideTile) {
      const u32 rows = work.kv_row_index(next);
      next = work.locate(first + kWideTile + own_row);
      if constexpr (F.is_latent) {
        fill(tile_pipeline, WideRows<Values, F.value_size>(values, rows),
             WideRows<Keys, F.head_size - F.value_size>(keys, rows));
      } else {
        fill(tile_pipeline, WideRows<Keys, F.head_size>(keys, rows));
        fill(tile_pipeline, WideRows<Values, F.value_size>(values, rows));
      }
    }
  }

 private:
  // Fills a pipeline's next stage with `rows`, and with any `later` channels after the values'.
  __forceinline__ static void fill(auto& pipeline, const auto& rows, const auto&... later) {
    pipeline.template write<true>([&](auto& tile) __attribute__((always_inline)) {
      (later.store(tile.atoms + F.value_size / 64), ...);
      rows.store(tile.atoms);
    });
  }
};

}  // namespace jbs::attention
