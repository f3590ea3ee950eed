// These types have the first matmul of latent_decode.cuh: a tile of 64 keys times 16 query rows. They also leave the
// tile's values in shared memory, as 16-bit floats. There is one for plain caches and one for quantized ones.
//
// The constructor starts on a chunk and stores the queries. `multiply` must be given the tiles in order, and begins
// with a barrier, so a warp may call it as soon as it has itself finished with the tile before. Between two calls,
// `load` is given the next tile. `channel_at` says which channel a column of the tile has. The wgmma wrapper
// `multiply_keys` is in the generated source.
#pragma once

#include "common/attention/wide/step_fragment.cuh"
#include "common/attention/wide/work.cuh"
#include "common/ptx/fragments.cuh"
#include "sm90/attention/wide/rows.cuh"
#include "sm90/wgmma.cuh"

namespace jbs::attention {

using namespace sm90;

constexpr int kLatentRows = 16;

// `LatentScores` has a thread's scores of two keys, eight apart, and the scales that those keys' values still lack.
struct LatentScores {
  Accumulator<kLatentRows> scores;
  Pair<float> value_scales;
};

// Looks up the key that this lane names in the tile from `first_key`.
inline PageSlot locate_in_tile(const auto& work, int first_key) {
  return work.locate(first_key + wide_warp_row() + threadIdx.x % kWideWarpRows);
}

// `PlainScores` copies a tile and waits for it. The SM's other CTA keeps the memory busy while this one multiplies.
template <Features F, class Keys, class Values>
class PlainScores {
 public:
  using Tile = SmemTile<kWideTile, F.head_size>;
  using Queries = SmemTile<kLatentRows, F.head_size>;

  __forceinline__ PlainScores(const auto& work, const auto* query, const Keys& keys, const Values& values,
                              Queries& queries)
      : keys_(keys), values_(values), next_(locate_in_tile(work, work.chunk.keys.start)) {
    const int row = threadIdx.x / 8, vector = threadIdx.x % 8;
    const auto* from = query + u64(work.query_row_index(row)) * F.head_size + 8 * vector;
    static_for<Queries::kAtoms>(
        [&](int atom) { copy_vector_if(true, queries.atoms[atom].vector_at(row, vector), from + 64 * atom); });
    if (work.chunk.keys.start >= work.chunk.keys.end) wait_for_copies();  // since no tile will
  }

  static int channel_at(int column) { return column; }

  void load(const auto&, int) const {}  // there is no room until the tile before is done with

  __forceinline__ LatentScores multiply(const auto& work, int first_key, const Queries& queries, Tile& tile) {
    const u32 rows = work.kv_row_index(next_);
    __syncthreads();
    WideRows<Values, F.value_size>(values_, rows).store(tile.atoms);
    WideRows<Keys, F.head_size - F.value_size>(keys_, rows).store(tile.atoms + F.value_size / 64);
    next_ = locate_in_tile(work, first_key + kWideTile);
    wait_for_copies();
    fence_async_proxy();
    __syncthreads();

    Accumulator<kLatentRows> scores;
    const Descriptor a(&tile), b(&queries);
    pin(scores);
    begin_mma_group();
    static_for<F.head_size / 16>([&](auto slice) {
      multiply_keys<slice != 0>(scores, a.swizzled(Tile::slice_offset(slice)),
                                b.swizzled(Queries::slice_offset(slice)));
    });
    commit_mma_group();
    wait_for_mma_groups<0>();
    pin(scores);
    return {scores, {1, 1}};
  }

 private:
  const Keys keys_;
  const Values values_;
  PageSlot next_;
};

// `PackedScores` loads codes into registers and decodes each once, into an operand that the MMA takes from there and
// that is also stored for the second matmul.
//
// The fence before the second matmul waits for any loads in flight. So those start after it, and arrive while
// that matmul runs.
template <Features F, class Keys, class Values>
class PackedScores {
  using KeyFragment = StepFragment<Keys, kWideWarpRows, F.head_size - F.value_size, bfloat16, 1>;
  using ValueFragment = StepFragment<Values, kWideWarpRows, F.value_size, bfloat16, 1>;
  static constexpr int kValueAtoms = F.value_size / 64;
  static_assert(KeyFragment::kSlices == 4);

 public:
  using Tile = SmemTile<kWideTile, F.value_size>;
  using Queries = SmemTile<kLatentRows, F.head_size>;

  __forceinline__ PackedScores(const auto& work, const bfloat16* query, const Keys& keys, const Values& values,
                               Queries& queries)
      : keys_(keys), values_(values), next_(locate_in_tile(work, work.chunk.keys.start)) {
    load(work, work.chunk.keys.start);
    store_queries<ValueFragment>(work, query, queries.atoms);
    store_queries<KeyFragment>(work, query + F.value_size, queries.atoms + kValueAtoms);
    fence_async_proxy();
  }

  static int channel_at(int column) {
    const int word = column / 8, start = ValueFragment::column(word / ValueFragment::kRunWords, column / 2 % 4);
    return start + ValueFragment::place_of(word) + column % 2 * ValueFragment::kStride;
  }

  // Starts loading the tile from `first_key`, and looks up the one after it.
  __forceinline__ void load(const auto& work, int first_key) {
    const u32 rows = work.kv_row_index(next_);
    value_fragment_.load(values_, rows);
    key_fragment_.load(keys_, rows);
    next_ = locate_in_tile(work, first_key + kWideTile);
  }

  __forceinline__ LatentScores multiply(const auto&, int, const Queries& queries, Tile& tile) {
    if constexpr (Values::kHasExtremeScales) {
      if (__syncthreads_or(value_fragment_.has_extreme_scales())) return decode<true>(queries, tile);
    } else {
      __syncthreads();
    }
    return decode<false>(queries, tile);
  }

 private:
  // The loop in the `pin` of a fragment is unrolled too late to keep these in registers.
  __forceinline__ static void pin_slices(Fragment (&slices)[4]) {
    static_for<16>([&](int i) { asm volatile("" : "+r"(slices[i / 4][i % 4])::"memory"); });
  }

  // Stores the A operand of one slice of a warp's 16 rows.
  static void store_slice(auto* atoms, int first_row, int slice, const Fragment& operand) {
    const int lane = threadIdx.x % 32;
    store_fragment(atoms[slice / 4].vector_at(first_row + lane % 16, slice % 4 * 2 + lane / 16), operand);
  }

  // Stores the queries' channels from `first` on, in the order in which a `Layout` has its channels.
  template <class Layout>
  __forceinline__ static void store_queries(const auto& work, const bfloat16* first, auto* atoms) {
    const auto row = [&](int half) {
      return first + u64(work.query_row_index(threadIdx.x % 32 / 4 + 8 * half)) * F.head_size;
    };
    for (int run = warp_index(); run < Layout::kRuns; run += 4) {
      Layout::template load_queries<bfloat16>(
          {row(0), row(1)}, run, [&](int slice, const auto& terms) { store_slice(atoms, 0, slice, terms[0]); });
    }
  }

  template <bool kIsSlowPath>
  __forceinline__ LatentScores decode(const Queries& queries, Tile& tile) {
    Pair<float> scales;
    static_for<2>([&](int half) {
      scales[half] =
          value_fragment_.scale_of(threadIdx.x % 32 / 4 + 8 * half, kIsSlowPath ? 1 : Values::kDeferredFactor);
    });

    // A swizzle atom's MMAs run while the next atom is decoded. The keys' own channels come first, as atom -1.
    Accumulator<kLatentRows> latent_scores, own_scores;
    Fragment operands[2][4];
    const Descriptor b(&queries);
    static_for<1 + kValueAtoms>([&](auto step) __attribute__((always_inline)) {
      constexpr int kAtom = step.value - 1;
      Fragment(&slices)[4] = operands[step.value % 2];
      static_for<16>([&](auto i) __attribute__((always_inline)) {
        const int word = 8 * larger(kAtom, 0) + i / 2;
        slices[i / 4][i % 4] = kAtom < 0 ? key_fragment_.template word<false>(i % 2, i / 2)[0]
                                         : value_fragment_.template word<kIsSlowPath>(i % 2, word)[0];
      });
      pin_slices(slices);
      if constexpr (kAtom >= 0) {
        static_for<4>([&](int i) { store_slice(tile.atoms, wide_warp_row(), 4 * kAtom + i, slices[i]); });
      }
      begin_mma_group();
      static_for<4>([&](auto i) {
        const u64 own = b.swizzled(Queries::slice_offset(4 * (kAtom < 0 ? kValueAtoms : kAtom) + i));
        multiply_keys<(kAtom > 0 || i.value > 0)>(kAtom < 0 ? own_scores : latent_scores, slices[i], own);
      });
      commit_mma_group();
      wait_for_mma_groups<(kAtom + 1 < kValueAtoms)>();
      if constexpr (kAtom >= 0) pin_slices(operands[kAtom % 2]);
    });
    pin_slices(operands[kValueAtoms % 2]);
    pin(latent_scores);
    pin(own_scores);
    static_for<kLatentRows / 2>(
        [&](int i) { own_scores.values[i] = fmaf(latent_scores.values[i], scales[i / 2 % 2], own_scores.values[i]); });
    return {own_scores, scales};
  }

  const Keys keys_;
  const Values values_;
  PageSlot next_;  // where this lane's key lies in the next tile to load
  KeyFragment key_fragment_;
  ValueFragment value_fragment_;
};

}  // namespace jbs::attention
