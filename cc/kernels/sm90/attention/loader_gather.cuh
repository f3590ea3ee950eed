// These are the producers for keys and values that TMA cannot copy: those that are quantized, or in pages or a ring of
// an odd size. Four warps gather the rows into registers, and decode them into the pipelines' stages. The queries still
// come by TMA.
#pragma once

#include "common/attention/dequantize_kv.cuh"
#include "sm90/attention/loaders.cuh"

namespace jbs::attention {

// In `GatherLoader`, each warp decodes a quarter of a tile's rows. It takes them in parts, and loads
// each part while it decodes the one before.
template <FlashConfig C, Features F, class Keys, class Values>
struct GatherLoader {
  static constexpr int kWarps = 4;
  static constexpr bool kAlignsTiles = false;

  const TensorMap& queries;
  Keys keys;
  Values values;

  void start() const { queries.prefetch(); }

  __forceinline__ void load(auto& pipelines, const auto& problem, const WorkTile& work) const {
    const auto locate = [&](int tile) {
      return problem.locate(work.sequence, work.span.nearest(tile + warp_row() + threadIdx.x % 32));
    };
    u32 rows = problem.kv_row_index(locate(work.last_tile), work.head / F.gqa_group());

    // Fills a stage, whose first part is already loading. `start_next` starts loading the first part of the next stage.
    // Each other load is delayed until the part before has arrived. That one need not be, since ptxas gives loads that
    // are used nearby a wait of their own.
    const auto fill = [&](auto& pipeline, const auto& reader, auto part,
                          auto start_next) __attribute__((always_inline)) {
      pipeline.write([&](auto& smem_tile) __attribute__((always_inline)) {
        static_for<kParts - 1>([&](int index) __attribute__((always_inline)) {
          const decltype(part) next(reader, rows + zero_after(part.runs[0], problem.sizes.batch), index + 1);
          part.store(smem_tile, warp_row(), index);
          part = next;
        });
        start_next();
        part.store(smem_tile, warp_row(), kParts - 1);
      });
    };

    // Prologue: start loading the first keys.
    DecodedRows<Keys, kPartRows, F.head_size> first_keys(keys, rows);
#pragma unroll 1
    for (int tile = 0, key = work.last_tile; tile < work.tiles; ++tile, key -= C.keys) {
      // Look up the next tile's pages, and fill a stage of keys.
      const PageSlot next = locate(key - C.keys);
      DecodedRows<Values, kPartRows, F.value_size> first_values;
      fill(pipelines.keys, keys, first_keys, [&] { first_values = {values, rows}; });

      // Load the queries only now, since their one stage is the last to come free.
      if (tile == 0 && warp_index() % kWarps == 0) tma_load_queries(pipelines, queries, problem, work);

      // Fill a stage of values, and start loading the next keys.
      fill(pipelines.values, values, first_values, [&] {
        rows = problem.kv_row_index(next, work.head / F.gqa_group());
        first_keys = {keys, rows};
      });
    }
  }

 private:
  // A warp has registers for two parts, of up to 2048 channels each.
  static constexpr int kWarpRows = C.keys / kWarps, kParts = kWarpRows * F.head_size > 4096 ? 4 : 2;
  static constexpr int kPartRows = kWarpRows / kParts;

  static int warp_row() { return warpgroup_thread() / 32 * kWarpRows; }
};

// A `ScratchLoader` copies the sequences that dequantize_kv.cuh has decoded in an earlier kernel, and gathers the
// others. Either way each warp fills a quarter of a tile, so that a stage's barrier counts the same arrivals.
template <FlashConfig C, Features F, class Gather>
struct ScratchLoader {
  static constexpr int kWarps = Gather::kWarps;
  static constexpr bool kAlignsTiles = false;

  Gather gather;
  const KvScratch& scratch;
  const TensorMap &keys, &values;

  void start() const {
    gather.start();
    keys.prefetch();
    values.prefetch();
    pdl_wait();
  }

  __forceinline__ void load(auto& pipelines, const auto& problem, const WorkTile& work) const {
    const KvScratch::Share share = scratch.share(problem, work.sequence);
    if (!share.is_used) return gather.load(pipelines, problem, work);
    const int row = warp_index() % kWarps * (C.keys / kWarps);
    const auto copy = [&](auto& pipeline, const TensorMap& map, int key) {
      pipeline.produce(sizeof(pipeline.stages.payloads[0]) / kWarps, [&](auto& tile, Barrier& barrier) {
        tma_load_rows(tile, row, map, work.head / F.gqa_group(), share.slot_of(key + row), 0, barrier);
      });
    };
    in_order_of_use<C>(
        work,
        [&] {
          if (row == 0) tma_load_queries(pipelines, gather.queries, problem, work);
        },
        [&](int key) { copy(pipelines.keys, keys, key); }, [&](int key) { copy(pipelines.values, values, key); });
  }
};

}  // namespace jbs::attention
