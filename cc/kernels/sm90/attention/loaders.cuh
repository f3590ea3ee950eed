// Loaders are the ways in which the producer fills the flash kernel's pipelines. Each loader_*.cuh has more.
//
// A loader uses `kWarps` of the producer's warps. They call `start` once, and then `load` for each work tile. With
// `kAlignsTiles`, it needs the tiles of keys to start at multiples of their size.
#pragma once

#include "common/ptx/tma.cuh"
#include "sm90/attention/mainloop.cuh"

namespace jbs::attention {

// Copies the map's box to a tile, from `row` on, one swizzle atom at a time. The map's axes are channels, heads, tokens
// and sequences. Tokens before the first read as zeros.
__forceinline__ void tma_load_rows(auto& tile, int row, const TensorMap& map, int head, int token, int sequence,
                                   Barrier& barrier) {
  static_for<sizeof(tile) / sizeof(tile.atoms[0])>(
      [&](int i) { map.load(tile.atoms[i].rows[row], int4{64 * i, head, token, sequence}, barrier); });
}

// Fills a pipeline's next stage with one box.
__forceinline__ void tma_load_tile(auto& pipeline, const TensorMap& map, int head, int token, int sequence) {
  pipeline.produce(sizeof(pipeline.stages.payloads[0]),
                   [&](auto& tile, Barrier& barrier) { tma_load_rows(tile, 0, map, head, token, sequence, barrier); });
}

// Fills the stage of queries. Rows past those of the work tile's sequence are loaded too, but give no results.
__forceinline__ void tma_load_queries(auto& pipelines, const TensorMap& map, const auto& problem,
                                      const WorkTile& work) {
  const Pair<int> at = problem.query_coordinates(work.sequence, work.first_query);
  tma_load_tile(pipelines.queries, map, work.head, at[0], at[1]);
}

// Loads a work tile's operands in the order in which consumers use them, with keys one tile ahead of values. Only the
// queries come later than that, after the first keys, since their one stage is the last to come free.
template <FlashConfig C>
__forceinline__ void in_order_of_use(const WorkTile& work, auto load_queries, auto load_keys, auto load_values) {
#pragma unroll 1
  for (int tile = 0, key = work.last_tile; tile <= work.tiles; ++tile, key -= C.keys) {
    if (tile < work.tiles) load_keys(key);
    if (tile == 0) {
      load_queries();
    } else {
      load_values(key + C.keys);
    }
  }
}

// A `TmaLoader` copies 16-bit keys and values that lie in order.
template <FlashConfig C, Features F>
struct TmaLoader {
  static constexpr int kWarps = 1;
  static constexpr bool kAlignsTiles = false;

  const TensorMap &queries, &keys, &values;

  void start() const {
    queries.prefetch();
    keys.prefetch();
    values.prefetch();
  }

  __forceinline__ void load(auto& pipelines, const auto& problem, const WorkTile& work) const {
    const int head = work.head / F.gqa_group(), page = problem.locate(work.sequence, 0).page;
    in_order_of_use<C>(
        work, [&] { tma_load_queries(pipelines, queries, problem, work); },
        [&](int key) { tma_load_tile(pipelines.keys, keys, head, key, page); },
        [&](int key) { tma_load_tile(pipelines.values, values, head, key, page); });
  }
};

// An `Fp8Loader` copies the tiles that quantize_qkv.cuh has written in an earlier kernel.
template <FlashConfig C, Features F>
struct Fp8Loader {
  static constexpr int kWarps = 1;
  static constexpr bool kAlignsTiles = true;

  QuantizedQkv<F.head_size, C.channels> from;

  void start() const { pdl_wait(); }

  __forceinline__ void load(auto& pipelines, const auto&, const WorkTile& work) const {
    const u64 head = u64(work.sequence.index) * F.heads + work.head;
    const auto tile = [&](u32 key) { return head / F.gqa_group() * from.key_tiles + key / kTileKeys; };
    in_order_of_use<C>(
        work,
        [&] {
          copy(pipelines.queries, &from.queries[head * from.query_tiles + work.first_query / kTileQueries], true);
        },
        [&](int key) { copy(pipelines.keys, &from.keys[tile(key)]); },
        [&](int key) { copy(pipelines.values, &from.values[tile(key) * from.kChannelSplits + work.channel_split]); });
  }

 private:
  static void copy(auto& pipeline, const void* source, bool is_read_once = false) {
    pipeline.produce(sizeof(pipeline.stages.payloads[0]), [&](auto& tile, Barrier& barrier) {
      load_bytes<1>(&tile, source, sizeof(tile), barrier, CachePolicy::choose(is_read_once));
    });
  }
};

}  // namespace jbs::attention
