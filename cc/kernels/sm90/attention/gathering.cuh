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
        early_keys.store(panels, 0);
        early_values = {values, rows, 0};
        late.store(panels, 1);
      });
      if (tile == 0 && warp_index() % kWarps == 0) {
        copy_panels(rings.queries, queries, work.head, work.first_query, work.sequence.index);
      }
      rings.values.write([&](auto& panels) __attribute__((always_inline)) {
        const Half<Values> late(values, after(early_values), 1);
        early_values.store(panels, 0);
        rows = problem.key_row(next, work.head / F.group());
        early_keys = {keys, rows, 0};
        late.store(panels, 1);
      });
    }
  }

 private:
  static constexpr int kWarpRows = C.keys / kWarps, kRowLanes = F.head_size / 16, kPassRows = 32 / kRowLanes;
  static constexpr int kPasses = kWarpRows / kPassRows / 2;

  static int warp_row() { return warpgroup_thread() / 32 * kWarpRows; }

  // A thread has 16 channels of a row in each pass. Eight neighbouring lanes take one panel of two rows, and so store
  // to different banks.
  template <class Rows>
  struct Half {
    typename Rows::template Run<16> runs[kPasses];
    float row_scales;

    static int run() { return threadIdx.x % 4 + threadIdx.x / 8 % (kRowLanes / 4) * 4; }
    static int row(int half, int pass) {
      return (half * kPasses + pass) * kPassRows + threadIdx.x / 4 % 2 + threadIdx.x % 32 / (2 * kRowLanes) * 2;
    }

    Half() = default;
    // Each lane has one of the warp's `rows`.
    __forceinline__ Half(const Rows& from, u32 rows, int half) : row_scales(from.row_scale(rows)) {
      static_for<kPasses>(
          [&](int pass) { runs[pass] = from.template load<16>(__shfl_sync(~0u, rows, row(half, pass)), 16 * run()); });
      __syncwarp();
    }

    __forceinline__ void store(auto& panels, int half) const {
      static_for<kPasses>([&](int pass) {
        const float row_scale = Rows::kHasRowScales ? __shfl_sync(~0u, row_scales, row(half, pass)) : 1;
        static_for<2>([&](int i) {
          store_vector(panels.piece(warp_row() + row(half, pass), 2 * run() + i),
                       in_order(runs[pass], 8 * i, row_scale));
        });
      });
    }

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
};

}  // namespace jbs::attention
