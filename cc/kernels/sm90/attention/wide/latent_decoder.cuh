// `LatentDecoder` is the first matmul of latent_decode.cuh for a quantized cache. It decodes each code once, into an
// operand that the MMA takes from registers and that is also stored for the second matmul.
#pragma once

#include "common/attention/wide/step_fragment.cuh"
#include "common/ptx/fragments.cuh"
#include "sm90/attention/wide/rows.cuh"
#include "sm90/wgmma.cuh"

namespace jbs::attention {

using namespace sm90;

constexpr int kLatentRows = 16;

// `LatentScores` has a thread's scores of two MMA rows, eight apart, and the scales that their values still lack.
struct LatentScores {
  Accumulator<kLatentRows> scores;
  Pair<float> value_scales;
};

template <Features F, class Keys, class Values>
struct LatentDecoder {
  using KeyFragment = StepFragment<Keys, kWideWarpRows, F.head_size - F.value_size, bfloat16, 1>;
  using ValueFragment = StepFragment<Values, kWideWarpRows, F.value_size, bfloat16, 1>;
  using Tile = SmemTile<kWideTile, F.value_size>;
  using Queries = SmemTile<kLatentRows, F.head_size>;
  static_assert(KeyFragment::kSlices == 4);

  KeyFragment key_fragment;
  ValueFragment value_fragment;

  static int channel_at(int column) {
    const int word = column / 8, start = ValueFragment::column(word / ValueFragment::kRunWords, column / 2 % 4);
    return start + ValueFragment::place_of(word) + column % 2 * ValueFragment::kStride;
  }

  // Stores the queries, with their channels in the order of the fragments'. The CTA's first `warps` share the work.
  __forceinline__ static void store_queries(const auto& work, const bfloat16* query, Queries& queries, int warps) {
    const auto store_to = [](auto* atoms) {
      return [=](int slice, const auto& terms) { store_slice(atoms, 0, slice, terms[0]); };
    };
    for (int run = warp_index(); run < ValueFragment::kRuns + KeyFragment::kRuns; run += warps) {
      if (const int key_run = run - ValueFragment::kRuns; key_run < 0) {
        ValueFragment::load_queries(work, query, run, store_to(queries.atoms));
      } else {
        KeyFragment::load_queries(work, query + F.value_size, key_run, store_to(queries.atoms + Tile::kAtoms));
      }
    }
    fence_async_proxy();
  }

  // Multiplies the fragments, whose two MMA rows have the row scales `scales`, and calls `on_issued(atom)` after
  // starting each swizzle atom's MMAs. Extreme scales need the slow path, which the whole warpgroup must take together.
  template <bool kIsSlowPath>
  __forceinline__ LatentScores multiply(Pair<float> scales, const Queries& queries, Tile& tile, auto on_issued) const {
    // A swizzle atom's MMAs run while the next atom is decoded. The keys' own channels come first, as atom -1.
    Accumulator<kLatentRows> latent_scores, own_scores;
    Fragment operands[2][4];
    const u64 b = Descriptor(&queries).swizzled(0);
    static_for<1 + Tile::kAtoms>([&](auto step) __attribute__((always_inline)) {
      constexpr int kAtom = step.value - 1;
      Fragment(&slices)[4] = operands[step.value % 2];
      static_for<16>([&](auto i) __attribute__((always_inline)) {
        const int word = 8 * larger(kAtom, 0) + i / 2;
        slices[i / 4][i % 4] = kAtom < 0 ? key_fragment.template word<false>(i % 2, i / 2)[0]
                                         : value_fragment.template word<kIsSlowPath>(i % 2, word)[0];
      });
      pin_slices(slices);
      if constexpr (kAtom >= 0) {
        static_for<4>([&](int i) { store_slice(tile.atoms, wide_warp_row(), 4 * kAtom + i, slices[i]); });
      }
      begin_mma_group();
      static_for<4>([&](auto i) {
        const u64 own = advanced(b, Queries::slice_offset(4 * (kAtom < 0 ? Tile::kAtoms : kAtom) + i));
        multiply_keys<(kAtom > 0 || i.value > 0)>(kAtom < 0 ? own_scores : latent_scores, slices[i], own);
      });
      commit_mma_group();
      on_issued(kAtom);
      wait_for_mma_groups<(kAtom + 1 < Tile::kAtoms)>();
      if constexpr (kAtom >= 0) pin_slices(operands[kAtom % 2]);
    });
    pin_slices(operands[Tile::kAtoms % 2]);
    pin(latent_scores);
    pin(own_scores);
    if constexpr (!kIsSlowPath) static_for<2>([&](int half) { scales[half] *= Values::kDeferredFactor; });
    static_for<kLatentRows / 2>(
        [&](int i) { own_scores.values[i] = fmaf(latent_scores.values[i], scales[i / 2 % 2], own_scores.values[i]); });
    return {own_scores, scales};
  }

 private:
  // The loop in the `pin` of a fragment is unrolled too late to keep these in registers.
  __forceinline__ static void pin_slices(Fragment (&slices)[4]) {
    static_for<16>([&](int i) { asm volatile("" : "+r"(slices[i / 4][i % 4])::"memory"); });
  }

  // Stores the A operand of one slice of a warp's 16 rows.
  static void store_slice(auto* atoms, int first_row, int slice, const Fragment& operand) {
    const int lane = threadIdx.x % 32;
    const SmemAddress in_first_atom = atoms->vector_at(first_row + lane % 16, slice % 4 * 2 + lane / 16);
    store_fragment(in_first_atom + slice / 4 * sizeof(*atoms), operand);
  }
};

}  // namespace jbs::attention
