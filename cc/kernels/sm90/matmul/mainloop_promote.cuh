// `PromoteMainloop` is the mainloop with a second accumulator. The tensor cores sum one scale group (128 of K) from
// zero into that *partial* accumulator. Ordinary float32 arithmetic then *promotes* it: scales it, and adds it to the
// main accumulators. Float32 block scales need this, and so do FP8 MMAs, which keep only about 13 bits of a running
// sum.
//
// In each step, a warpgroup takes one scale group of each of its weight tiles:
// - A *half* is one of the group's two tiles along K. Each half is decoded while the MMAs of the other run.
// - An *M-split* is the rows of x that one MMA takes. Where there are several, they share one decoding of the weights,
//   and the partial accumulator needs fewer registers.
// - A *unit* is one M-split of one weight tile: the MMAs whose results are promoted together.
//
// A consumer waits for the producer to fill each stage, and releases the stage after promoting its last unit. It also
// waits for its own MMAs before each promotion, so it is the other warpgroups that keep the tensor cores busy. With
// `looks_ahead`, it acquires the next stage early, and decodes its first half under the current stage's MMAs.
//
// An output tile with a deep row takes the loop in mainloop_exact.cuh instead.
#pragma once

#include "common/format/decode_bf16.cuh"
#include "sm90/matmul/mainloop_exact.cuh"
#include "sm90/matmul/warpgroup_operands.cuh"

namespace jbs::sm90 {

template <Config C, class Loader>
class PromoteMainloop {
  using Operands = WarpgroupOperands<C, Loader>;
  using Exact = ExactMainloop<C, Loader>;
  using Decoder = typename Loader::Decoder;
  using Stage = typename Loader::Stage;
  using Pipeline = typename Loader::Pipeline::Consumer;
  using Acc = Accumulator<C.block_m>;
  static_assert(C.wg_k_tiles == kGroupTiles);

 public:
  // This mainloop applies every scale itself, and leaves none to the epilogue.
  static constexpr float kAccScale = 1.f;
  static constexpr bool kScalesRows = true;

  __forceinline__ static void multiply(const Loader& loader, Pipeline& pipeline, Acc (&acc)[C.wg_n_tiles],
                                       const Problem& problem, const Work& work, int wg_n, int wg_k) {
    static_for<C.wg_n_tiles>([&](int tile) { acc[tile] = {}; });
    if (work.first_step >= work.end_step) return;

    PromoteMainloop self(loader, problem, work, wg_n, wg_k);
    if (!Exact(self.operands_).add_steps_if_deep(pipeline, acc)) {
      self.add_steps(pipeline, acc);
      self.scale_rows(pipeline.acquire(/*advances=*/false), acc);
    }

    // Release the last stage. Without the fence, the arrival can overtake the loads of x's row scales from it.
    if constexpr (kX == Scaling::kRow) __threadfence_block();
    pipeline.release_current();
  }

  // Returns whether a ragged tile has a deep row. Only the loop of the largest `tile_m` has the exact loop.
  __forceinline__ static bool needs_largest(const Loader& loader, const Pipeline& pipeline, const Problem& problem,
                                            const Work& work, int wg_n) {
    if constexpr (!Operands::kMayBeDeep) return false;
    return work.first_step < work.end_step &&
           Exact(PromoteMainloop(loader, problem, work, wg_n, 0).operands_).has_deep_rows(pipeline);
  }

 private:
  static constexpr Scaling kX = Loader::kX, kW = Loader::kW;
  static constexpr bool kIsInPlace = Operands::kIsInPlace, kFolds = Operands::kFolds;
  static constexpr int kSplitFragments = C.fragments() / C.m_splits;  // n8 fragments in an M-split
  static constexpr int kLastUnit = C.wg_n_tiles * C.m_splits - 1;
  // The accumulators leave no registers to spare if `kIsFull`, and plenty if `kIsRoomy`.
  static constexpr bool kIsFull = C.block_m * C.wg_n_tiles >= (C.consumers() == 4 ? 64 : 256);
  static constexpr bool kIsRoomy = !kIsFull && C.block_m * C.wg_n_tiles <= 128;

  // A folding decoder needs the weight's row scales now. Otherwise only `scale_rows` does, so they are prefetched.
  __forceinline__ PromoteMainloop(const Loader& loader, const Problem& problem, const Work& work, int wg_n, int wg_k)
      : operands_{loader, problem, work, wg_n * C.wg_n_tiles, wg_k} {
    if constexpr (kFolds) {
      static_for<C.wg_n_tiles>([&](int tile) { decoders_[tile] = Decoder(operands_.row_scales(tile)); });
    } else {
      prefetch_to_l1(loader.row_scale(problem, work, operands_.first_tile, even_n()));
    }
  }

  // Adds all steps to `acc`, and keeps the last stage.
  __forceinline__ void add_steps(Pipeline& pipeline, Acc (&acc)[C.wg_n_tiles]) {
    const Work& work = operands_.work;

    // Prologue.
    if constexpr (kIsRoomy) {
      hold(fragment_offset_.codes);
      hold(fragment_offset_.scales);
      hold(x_scale_offset_);
    }
    const Stage *stage = nullptr, *next = nullptr;
    if constexpr (C.is_ragged() || Operands::kMayBeDeep) {
      // Left unset, it would hold its registers in the kernel's other loops too. `decodes_in` says why.
      partial_ = {};
      pin(partial_);
    }
    if constexpr (C.looks_ahead) {
      next = &pipeline.acquire();
      load_weights(*next, 0);
      decode(0, 0);
    }

#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step) {
      // Promote the previous step's last unit, and release its stage. Within that step's own iteration, ptxas would
      // move the wait for those MMAs ahead of the decoding.
      if (step > work.first_step) {
        promote<kLastUnit>(*stage, acc);
        C.looks_ahead ? pipeline.release_previous(/*exists=*/true) : pipeline.release_current();
      }

      // Wait for the stage, and decode its first half, unless looking ahead has done both.
      stage = C.looks_ahead ? next : &pipeline.acquire();
      if constexpr (!C.looks_ahead) {
        load_weights(*stage, 0);
        decode(0, 0);
      }

      static_for<kLastUnit + 1>([&](auto unit) {
        constexpr int kTile = unit.value / C.m_splits, kSplit = unit.value % C.m_splits;
        constexpr int kNextTile = (kTile + 1) % C.wg_n_tiles;  // tile 0 is the next stage's
        constexpr bool kDecodesNext = !kIsInPlace && (C.looks_ahead || kNextTile > 0);

        // Issue the MMAs, and decode the second half while those of the first run.
        issue_mmas<0>(*stage, kTile, kSplit);
        if (kSplit == 0 && (kNextTile > 0 || decodes_in<C>(step, operands_.problem))) decode(kTile, 1);
        issue_mmas<1>(*stage, kTile, kSplit);

        // Load the next tile, and decode its first half once this tile's first half has retired.
        if constexpr (kDecodesNext && kSplit == 0) {
          if constexpr (kNextTile == 0) next = &pipeline.acquire(/*advances=*/step + 1 < work.end_step);
          load_weights(kNextTile == 0 ? *next : *stage, kNextTile);
        }
        if constexpr (kDecodesNext && kSplit + 1 == C.m_splits) {
          wait_for_mma_groups<1>();
          decode(kNextTile, 0);
        }

        // Promote.
        if constexpr (unit.value < kLastUnit) promote<unit.value>(*stage, acc);
      });
    }

    // Drain.
    promote<kLastUnit>(*stage, acc);
  }

  // Loads this thread's packed fragments of both halves of a weight tile.
  __forceinline__ void load_weights(const Stage& stage, int tile) {
    if constexpr (!kIsInPlace) {
      static_for<kGroupTiles>(
          [&](int half) { packed_[half] = operands_.weights(stage, tile, half).load_fragment(fragment_offset_); });
    }
  }

  // Decodes one half of the tile that `load_weights` loaded last.
  __forceinline__ void decode(int tile, int half) {
    if constexpr (kFolds) {
      fragments_[tile][half] = decoders_[tile].decode(packed_[half]);
    } else if constexpr (!kIsInPlace) {
      static_for<Decoder::kSlices>(
          [&](int slice) { fragments_[tile][half][slice] = Decoder::decode(packed_[half], slice); });
    }
    if constexpr (!kIsInPlace) static_for<Decoder::kSlices>([&](int slice) { pin(fragments_[tile][half][slice]); });
  }

  // Issues the MMAs of one half of a unit, of which the unit's first overwrites the partial accumulator. Each half is a
  // group of MMAs, unless the weight is in place: with no decoding between the halves, they form one group.
  template <int kHalf>
  __forceinline__ void issue_mmas(const Stage& stage, int tile, int split) {
    const Descriptor activations(Loader::activations(stage, C.block_m, operands_.wg_k));
    if (kHalf == 0 || !kIsInPlace) begin_mma_group();
    static_for<Decoder::kSlices * Loader::kTerms>([&](auto i) {
      constexpr bool kAdds = kHalf > 0 || i.value > 0;
      const int slice = i / Loader::kTerms, rows = split * kSplitFragments * kFragmentM * kSwizzleBytes;
      const int offset = Loader::activation_offset(C.block_m, kHalf, slice, i % Loader::kTerms);
      const u64 x = activations.swizzled(rows + offset);
      if constexpr (kIsInPlace) {
        mma<kAdds>(partial_, Descriptor(&operands_.weights(stage, tile, kHalf)).unswizzled(slice), x);
      } else {
        mma<kAdds>(partial_, fragments_[tile][kHalf][slice], x);
      }
    });
    if (kHalf == 1 || !kIsInPlace) commit_mma_group();
  }

  // Waits for a unit's MMAs, and adds the partial accumulator, times the group's scales, to the main accumulators.
  template <int kUnit>
  __forceinline__ void promote(const Stage& stage, Acc (&tiles)[C.wg_n_tiles]) {
    constexpr int kTile = kUnit / C.m_splits, kSplit = kUnit % C.m_splits;
    Acc& acc = tiles[kTile];

    // Load a few scales of x while the MMAs run, where registers allow. Loading many would delay the promotion.
    constexpr int kEarlyFragments = kIsFull                                 ? 0
                                    : C.block_m <= 64 && C.consumers() == 2 ? kSplitFragments
                                                                            : smaller(kSplitFragments, 4);
    const Pair<float> w_scale = w_scales(stage, kTile);
    constexpr bool kHasXScales = kTile > 0 && C.block_m <= 64;  // they are left from the first weight tile
    const auto load_x_scales = [&](auto n8) {
      if (!kHasXScales) x_scales_[n8] = x_scales(stage, kSplit * kSplitFragments + n8, w_scale);
    };
    static_for<kEarlyFragments>(load_x_scales);

    // Wait for the MMAs.
    wait_for_mma_groups<0>();
    pin(partial_);

    // Scale and add.
    static_for<kSplitFragments>([&](auto n8) {
      if (n8 >= kEarlyFragments) load_x_scales(n8);
      static_for<4>([&](int i) {
        const float x = x_scales_[n8][i % 2];
        const float scale = kW == Scaling::kGroup || kX == Scaling::kNone ? x * w_scale[i / 2] : x;
        float& sum = acc.values[4 * (kSplit * kSplitFragments + n8) + i];
        sum = fmaf(partial_.values[4 * n8 + i], scale, sum);
      });
    });
    pin(acc);
  }

  // Returns the group's scales in this thread's two rows of a weight tile. Under `Scaling::kBlock`, all of a
  // warpgroup's tiles lie in one block of 128 rows.
  __forceinline__ Pair<float> w_scales(const Stage& stage, int tile) const {
    const int first = Loader::kXScales + operands_.wg_k * Loader::kWeightRows, first_tile = operands_.first_tile;
    Pair<float> pair{1.f, 1.f};
    if constexpr (kW == Scaling::kGroup) {
      pair = load_vector<Pair<float>>(&stage.scales[first + (first_tile + tile) * kTileN + even_n()]);
    } else if constexpr (kW == Scaling::kBlock) {
      pair[0] = pair[1] = stage.scales[first + (first_tile + C.block_n_tiles() % 2 * (operands_.work.n_tile % 2)) / 2];
    }
    return {pair[0] * Decoder::kAccScale, pair[1] * Decoder::kAccScale};
  }

  // Returns the group's scales in this thread's two rows of x in an n8 fragment. They include the weight's scale where
  // all of the warpgroup's weight rows share one.
  __forceinline__ Pair<float> x_scales(const Stage& stage, int n8, Pair<float> w_scale) const {
    if constexpr (kX != Scaling::kGroup) return {1.f, 1.f};
    const float* of_fragment = &stage.scales[operands_.wg_k * Loader::kBlockM + n8 * kFragmentM];
    const auto pair = load_vector<Pair<float>>(reinterpret_cast<const u8*>(of_fragment) + x_scale_offset_);
    return kW == Scaling::kBlock ? Pair<float>{pair[0] * w_scale[0], pair[1] * w_scale[0]} : pair;
  }

  // Multiplies the accumulators by the row scales of both operands. The two scales are multiplied together first,
  // since either alone could take an accumulator out of float32's range.
  __forceinline__ void scale_rows(const Stage& stage, Acc (&acc)[C.wg_n_tiles]) const {
    static_for<C.wg_n_tiles>([&](auto tile) {
      const Pair<float> w_scale = operands_.row_scales(tile, kFolds ? Operands::thread_anew() / 4 * 2 : even_n());
      static_for<C.fragments()>([&](auto n8) {
        Pair<float> x_scale{1.f, 1.f};
        if constexpr (kX == Scaling::kRow) {
          x_scale = load_vector<Pair<float>>(&stage.scales[n8 * kFragmentM + fragment_column()]);
        }
        static_for<4>([&](int i) { acc[tile].values[4 * n8 + i] *= x_scale[i % 2] * w_scale[i / 2]; });
      });
    });
  }

  Operands operands_;
  typename Decoder::Tile::FragmentOffset fragment_offset_ = warpgroup_thread();
  u32 x_scale_offset_ = fragment_column() * sizeof(float);  // bytes from a fragment's scales to this thread's
  Pair<float> x_scales_[kSplitFragments] = {};
  Decoder decoders_[C.wg_n_tiles];
  typename Decoder::Tile::PackedFragment packed_[kGroupTiles];
  Vector<Fragment, Decoder::kSlices> fragments_[C.wg_n_tiles][kGroupTiles] = {};  // decoded, by tile and half
  Accumulator<C.block_m / C.m_splits> partial_;
};

}  // namespace jbs::sm90
