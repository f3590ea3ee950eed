// The ways in which the producer fills the flash kernel's rings, with `kWarps` of its warps.
#pragma once

#include "sm90/attention/products.cuh"
#include "sm90/tma.cuh"

namespace jbs::attention {

// The map's axes are channels, heads, tokens and sequences. Tokens before the first read as zeros.
__forceinline__ void copy_panels(auto& ring, const TensorMap& map, int head, int token, int sequence) {
  ring.produce(sizeof(ring.stages.payloads[0]), [&](auto& tile, Barrier& barrier) {
    static_for<sizeof(tile) / sizeof(tile.panels[0])>(
        [&](int i) { map.load(&tile.panels[i], int4{64 * i, head, token, sequence}, barrier); });
  });
}

// For 16-bit keys and values that lie in order.
template <Features F>
struct CopyingLoader {
  static constexpr int kWarps = 1;

  const TensorMap &queries, &keys, &values;

  void start() const { queries.prefetch(), keys.prefetch(), values.prefetch(); }
  void load_queries(auto& ring, const Work& work) const {
    copy_panels(ring, queries, work.head, work.first_query, work.sequence.index);
  }
  void load_keys(auto& ring, const auto& problem, const Work& work, int key) const {
    copy_panels(ring, keys, work.head / F.group(), key, problem.place(work.sequence, 0).page);
  }
  void load_values(auto& ring, const auto& problem, const Work& work, int key) const {
    copy_panels(ring, values, work.head / F.group(), key, problem.place(work.sequence, 0).page);
  }
};

// For any format, pages and rings. Each warp decodes a quarter of a tile's rows.
template <Flash C, Features F, class Keys, class Values>
struct GatheringLoader {
  static constexpr int kWarps = 4;

  const TensorMap& queries;
  Keys keys;
  Values values;

  void start() const { queries.prefetch(); }
  void load_queries(auto& ring, const Work& work) const {
    copy_panels(ring, queries, work.head, work.first_query, work.sequence.index);
  }
  __forceinline__ void load_keys(auto& ring, const auto& problem, const Work& work, int key) const {
    gather(keys, ring, problem, work, key);
  }
  __forceinline__ void load_values(auto& ring, const auto& problem, const Work& work, int key) const {
    gather(values, ring, problem, work, key);
  }

 private:
  static constexpr int kWarpRows = C.keys / kWarps, kRowLanes = F.head_size / 16, kPassRows = 32 / kRowLanes;
  static constexpr int kPasses = kWarpRows / kPassRows;

  template <class Rows>
  __forceinline__ static void gather(const Rows& from, auto& ring, const auto& problem, const Work& work, int key) {
    const int lane = threadIdx.x % 32, first = warpgroup_thread() / 32 * kWarpRows;
    // Eight neighbouring lanes take one panel of two rows, and so store to different banks.
    const int run = lane % 4 + lane / 8 % (kRowLanes / 4) * 4, row = lane / 4 % 2 + lane / (2 * kRowLanes) * 2;
    const Place place = problem.place(work.sequence, work.span.nearest(key + first + lane));
    const u32 rows = problem.key_row(place, work.head / F.group());
    const auto own = [&](auto by_lane, int pass) { return __shfl_sync(~0u, by_lane, pass * kPassRows + row); };

    typename Rows::template Run<16> runs[kPasses];
    static_for<kPasses>([&](int pass) { runs[pass] = from.template load<16>(own(rows, pass), 16 * run); });
    const float row_scales = from.row_scale(rows);
    ring.write([&](auto& tile) __attribute__((always_inline)) {
      static_for<kPasses>([&](int pass) {
        const float row_scale = Rows::kHasRowScales ? own(row_scales, pass) : 1;
        static_for<2>([&](int half) {
          void* piece = tile.piece(first + pass * kPassRows + row, 2 * run + half);
          store_vector(piece, in_order<Rows>(runs[pass], 8 * half, row_scale));
        });
      });
    });
  }

  template <class Rows>
  __forceinline__ static Vector<u32, 4> in_order(const auto& run, int first, float row_scale) {
    constexpr int kApart = Rows::kApart;
    const auto pair = [&](int i) {
      const int low = first + i - i / kApart % 2 * kApart;
      return Rows::pair(run, low, run, low + kApart, row_scale);
    };
    Vector<u32, 4> words;
    static_for<4>([&](int n) {
      const int half = 2 * n / kApart % 2;
      words[n] = kApart == 1 ? pair(2 * n) : halves_of(pair(2 * n), half, pair(2 * n + 1), half);
    });
    return words;
  }
};

// For the tiles that the kernel before this one has rounded.
template <Flash C, Features F>
struct RoundedLoader {
  static constexpr int kWarps = 1;

  Rounded<F.head_size, C.channels> from;

  void start() const { wait_for_previous_kernel(); }
  void load_queries(auto& ring, const Work& work) const {
    const u64 head = u64(work.sequence.index) * F.heads + work.head;
    copy(ring, &from.queries[head * from.query_tiles + work.first_query / kTileQueries], true);
  }
  void load_keys(auto& ring, const auto&, const Work& work, int key) const { copy(ring, &from.keys[tile(work, key)]); }
  void load_values(auto& ring, const auto&, const Work& work, int key) const {
    copy(ring, &from.values[tile(work, key) * from.kParts + work.part]);
  }

 private:
  u64 tile(const Work& work, u32 key) const {
    return (u64(work.sequence.index) * F.kv_heads + work.head / F.group()) * from.key_tiles + key / kTileKeys;
  }

  static void copy(auto& ring, const void* source, bool is_read_once = false) {
    ring.produce(sizeof(ring.stages.payloads[0]), [&](auto& tile, Barrier& barrier) {
      load_bytes<1>(&tile, source, sizeof(tile), barrier, CachePolicy::choose(is_read_once));
    });
  }
};

}  // namespace jbs::attention
