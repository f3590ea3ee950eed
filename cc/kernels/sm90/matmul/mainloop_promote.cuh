// The mainloop with a second accumulator. The tensor cores sum one group of 128 of K from zero, and ordinary
// float32 arithmetic scales that and adds it to the sums. Float32 block scales need this, and so do 8-bit MMAs, which
// keep only about 13 bits of a running sum.
//
// A warpgroup waits for each group's MMAs, so the tensor cores are kept busy by the other warpgroups.
#pragma once

#include "common/format/decode_bf16.cuh"
#include "common/format/decode_fp8.cuh"
#include "sm90/matmul/loader.cuh"

namespace jbs::sm90 {

template <Config C, class Loader>
class PromoteMainloop {
  using Decoder = typename Loader::Decoder;
  using Stage = typename Loader::Stage;
  using Pipeline = typename Loader::Pipeline::Consumer;
  using Acc = Accumulator<C.block_m>;
  static constexpr Scaling kX = Loader::kX, kW = Loader::kW;
  static_assert(C.wg_k_tiles == kGroupTiles);

 public:
  static constexpr float kAccScale = 1.f;
  static constexpr bool kScalesRows = true;

  __forceinline__ static void multiply(const Loader& loader, Pipeline& pipeline, Acc (&acc)[C.wg_n_tiles],
                                       const Problem& problem, const Work& work, int wg_n, int wg_k) {
    static_for<C.wg_n_tiles>([&](int tile) { acc[tile] = {}; });
    if (work.first_step >= work.end_step) return;

    PromoteMainloop self(loader, problem, work, wg_n, wg_k);
    if (!self.add_exactly_if_deep(pipeline, acc)) {
      self.add_steps(pipeline, acc);
      self.scale_rows(pipeline.acquire(/*advances=*/false), acc);
    }
    if constexpr (kX == Scaling::kRow) __threadfence_block();  // an arrival can overtake the loads of those scales
    pipeline.release_current();
  }

  // A ragged kernel has the exact loop only once.
  __forceinline__ static bool needs_largest(const Loader& loader, const Pipeline& pipeline, const Problem& problem,
                                            const Work& work, int wg_n) {
    if constexpr (!kMayBeDeep) return false;
    return work.first_step < work.end_step && PromoteMainloop(loader, problem, work, wg_n, 0).has_deep_rows(pipeline);
  }

 private:
  static constexpr int kSplitFragments = C.fragments() / C.m_splits, kLast = C.wg_n_tiles * C.m_splits - 1;
  static constexpr bool kIsDequantized = kSame<Decoder, DequantizedDecoder<kE4m3>>;
  static constexpr bool kIsInPlace = kIsDequantized || kSame<Decoder, InPlaceDecoder<kE4m3>>;
  static constexpr bool kFolds = Decoder::kSlices == 2 && !kIsInPlace;
  static constexpr bool kMayBeDeep = kFolds || kIsDequantized;  // MX activations only ever meet MX weights
  // The exact loop's MMAs are short, to leave registers for its scales.
  static constexpr int kExactM = C.block_m % 64 == 0 ? 64 : C.block_m / C.m_splits;
  // Whether the sums leave no registers to spare, and whether they leave plenty.
  static constexpr bool kIsFull = C.block_m * C.wg_n_tiles >= (C.consumers() == 4 ? 64 : 256);
  static constexpr bool kIsRoomy = !kIsFull && C.block_m * C.wg_n_tiles <= 128;

  __forceinline__ PromoteMainloop(const Loader& loader, const Problem& problem, const Work& work, int wg_n, int wg_k)
      : loader_(loader), problem_(problem), work_(work), first_tile_(wg_n * C.wg_n_tiles), wg_k_(wg_k) {
    if constexpr (kFolds) {
      static_for<C.wg_n_tiles>([&](int tile) { decoders_[tile] = Decoder(row_scales(tile)); });
    } else {
      prefetch_to_l1(loader.row_scale(problem, work, first_tile_, even_n()));
    }
  }

  // Deep rows take a loop of their own, since branches around rare code slow the usual one. Each warp looks at all of
  // the warpgroup's rows, so that they agree. A copy of the ring looks ahead to the first stage's token scales.
  __forceinline__ bool has_deep_rows(Pipeline pipeline) const {
    bool is_found = false;
    static_for<C.wg_n_tiles>([&](int tile) {
      const Pair<float> scales = row_scales(tile, threadIdx.x % 32 * 2);
      static_for<2>([&](int i) { is_found |= is_deep(scales[i]) || (kX == Scaling::kGroup && is_tiny(scales[i])); });
    });
    if constexpr (Loader::kIsXFolded) {
      const Stage& first = pipeline.acquire();
      static_for<ceil_div(C.block_m, 32)>(
          [&](int i) { is_found |= is_deep(first.scales[min(32 * i + int(threadIdx.x % 32), valid_m() - 1)]); });
    }
    return __any_sync(~0u, is_found);
  }

  // Each half of a group is decoded while MMAs that use the other run. A step's last MMAs are awaited in the next turn
  // of the loop: within one turn, ptxas would move that wait ahead of the decoding.
  __forceinline__ void add_steps(Pipeline& pipeline, Acc (&acc)[C.wg_n_tiles]) {
    if constexpr (kIsRoomy) hold(fragment_offset_.codes), hold(fragment_offset_.scales), hold(x_scale_offset_);
    const Stage *stage = nullptr, *next = nullptr;
    // Left unset, it would hold its registers in the other loops too. See `decodes_in`.
    if constexpr (C.is_ragged() || kMayBeDeep) partial_ = {}, pin(partial_);
    if constexpr (C.looks_ahead) next = &pipeline.acquire(), fetch(*next, 0), decode(0, 0);
#pragma unroll 1
    for (int step = work_.first_step; step < work_.end_step; ++step) {
      if (step > work_.first_step) {
        promote<kLast>(*stage, acc);
        C.looks_ahead ? pipeline.release_previous(/*exists=*/true) : pipeline.release_current();
      }
      stage = C.looks_ahead ? next : &pipeline.acquire();
      if constexpr (!C.looks_ahead) fetch(*stage, 0), decode(0, 0);
      static_for<kLast + 1>([&](auto i) {
        constexpr int kTile = i.value / C.m_splits, kSplit = i.value % C.m_splits,
                      kNextTile = (kTile + 1) % C.wg_n_tiles;
        constexpr bool kPrepares = !kIsInPlace && (C.looks_ahead || kNextTile > 0);
        start<0>(*stage, kTile, kSplit);
        if (kSplit == 0 && (kNextTile > 0 || decodes_in<C>(step, problem_))) decode(kTile, 1);
        start<1>(*stage, kTile, kSplit);
        if constexpr (kPrepares && kSplit == 0) {
          if constexpr (kNextTile == 0) next = &pipeline.acquire(/*advances=*/step + 1 < work_.end_step);
          fetch(kNextTile == 0 ? *next : *stage, kNextTile);
        }
        if constexpr (kPrepares && kSplit + 1 == C.m_splits) wait_for_mma_groups<1>(), decode(kNextTile, 0);
        if constexpr (i.value < kLast) promote<i.value>(*stage, acc);
      });
    }
    promote<kLast>(*stage, acc);
  }

  __forceinline__ bool add_exactly_if_deep(Pipeline& pipeline, Acc (&acc)[C.wg_n_tiles]) {
    if constexpr (C.block_m == Loader::kBlockM && kMayBeDeep) {
      if (!has_deep_rows(pipeline)) return false;
#pragma unroll 1
      for (int step = work_.first_step; step < work_.end_step; ++step) {
        add_exactly(pipeline.acquire(), step, acc);
        pipeline.release_current(/*is_done=*/step + 1 < work_.end_step);
      }
      return true;
    }
    return false;
  }

  // The scales here are whole, so those of the rows do not apply afterwards.
  __forceinline__ void add_exactly(const Stage& stage, int step, Acc (&acc)[C.wg_n_tiles]) {
    const int tile_m = C.tile_m(C.tile_m_index(valid_m())),
              first_block = (step * C.warpgroups_k + wg_k_) * kGroupBlocks;
    const Descriptor activations(Loader::activations(stage, tile_m, wg_k_));
#pragma unroll 1
    for (int block = 0; block < kGroupBlocks; ++block) {
      const ColumnValues<C.block_m> x_scales(
          [&](int m) { return exact_x_scale(stage, min(m, valid_m() - 1), first_block + block); });
      static_for<C.wg_n_tiles>([&](auto tile) {
        const auto [operand, w_scale] = unfolded(stage, tile, block, first_block);
        static_for<C.block_m / kExactM>([&](auto split) {
          // This branch also keeps ptxas from starting several MMAs at once, for which there are no registers.
          if (split * kExactM >= valid_m()) return;
          Accumulator<kExactM> partial{};
          pin(partial), begin_mma_group();
          mma<false>(partial, operand, activations.swizzled(split * kExactM * kSwizzleBytes + block * kSliceBytes));
          commit_mma_group(), wait_for_mma_groups<0>(), pin(partial);
          static_for<2 * partial.kFragments>([&](int j) {
            const int n8 = split * partial.kFragments + j / 2;
            const float x = x_scales.at(n8, j % 2);
            static_for<2>([&](int row) {
              const int i = 2 * row + j % 2;
              float& sum = acc[tile].values[4 * n8 + i];
              sum = fmaf(partial.values[j / 2 * 4 + i], x * w_scale[row], sum);
            });
          });
          pin(acc[tile]);
        });
      });
    }
  }

  __forceinline__ float exact_x_scale(const Stage& stage, int m, int block) const {
    const float scale = stage.scales[(kX == Scaling::kGroup ? wg_k_ * Loader::kBlockM : 0) + m];
    if (!Loader::kIsXFolded || !is_deep(scale)) return scale;
    return loader_.x_blocks.at(work_.batch * problem_.x_is_batched, work_.first_m + m, block);
  }

  // One block of a tile of weights as an MMA's operand, and the scales of this thread's two channels.
  __forceinline__ auto unfolded(const Stage& stage, int tile, int block, int first_block) const {
    const u32 thread = thread_anew(), n = thread / 4 * 2;
    struct {
      Conditional<kIsInPlace, u64, Fragment> operand;
      Pair<float> w_scale;
    } own{{}, row_scales(tile, n)};
    const auto& half = weights(stage, tile, block / 2);
    if constexpr (kIsInPlace) {
      own.operand = Descriptor(&half).unswizzled(block % 2);
      static_for<2>([&](int i) {
        const int row = loader_.weight_row(problem_, work_, first_tile_ + tile, n + i);
        if (is_deep(own.w_scale[i])) own.w_scale[i] = loader_.w_blocks.at(work_.matrix, row, first_block + block);
      });
    } else {
      const auto [fragment, bytes] = Decoder(own.w_scale).unfold(half.load_fragment(thread), block % 2);
      own.operand = fragment, own.w_scale = {widen(float8_e8m0fnu{u8(bytes[0])}), widen(float8_e8m0fnu{u8(bytes[1])})};
      pin(own.operand);
    }
    return own;
  }

  __forceinline__ void fetch(const Stage& stage, int tile) {
    if constexpr (!kIsInPlace) {
      static_for<kGroupTiles>(
          [&](int half) { packed_[half] = weights(stage, tile, half).load_fragment(fragment_offset_); });
    }
  }

  __forceinline__ const auto& weights(const Stage& stage, int tile, int half) const {
    return stage.weights[Loader::weight_index(first_tile_ + tile, wg_k_ * C.wg_k_tiles + half)];
  }

  __forceinline__ void decode(int tile, int half) {
    if constexpr (kFolds) {
      fragments_[tile][half] = decoders_[tile].decode(packed_[half]);
    } else if constexpr (!kIsInPlace) {
      static_for<Decoder::kSlices>(
          [&](int slice) { fragments_[tile][half][slice] = Decoder::decode(packed_[half], slice); });
    }
    if constexpr (!kIsInPlace) static_for<Decoder::kSlices>([&](int slice) { pin(fragments_[tile][half][slice]); });
  }

  template <int kHalf>
  __forceinline__ void start(const Stage& stage, int tile, int split) {
    const Descriptor activations(Loader::activations(stage, C.block_m, wg_k_));
    if (kHalf == 0 || !kIsInPlace) begin_mma_group();
    static_for<Decoder::kSlices * Loader::kTerms>([&](auto i) {
      constexpr bool kAdds = kHalf > 0 || i.value > 0;
      const int slice = i / Loader::kTerms, rows = split * kSplitFragments * kFragmentM * kSwizzleBytes;
      const int offset = Loader::activation_offset(C.block_m, kHalf, slice, i % Loader::kTerms);
      const u64 x = activations.swizzled(rows + offset);
      if constexpr (kIsInPlace) {
        mma<kAdds>(partial_, Descriptor(&weights(stage, tile, kHalf)).unswizzled(slice), x);
      } else {
        mma<kAdds>(partial_, fragments_[tile][kHalf][slice], x);
      }
    });
    if (kHalf == 1 || !kIsInPlace) commit_mma_group();
  }

  template <int kIndex>
  __forceinline__ void promote(const Stage& stage, Acc (&tiles)[C.wg_n_tiles]) {
    constexpr int kTile = kIndex / C.m_splits, kSplit = kIndex % C.m_splits;
    Acc& acc = tiles[kTile];
    // A few token scales are fetched while the MMAs run, where registers allow. Many would hold up the sums.
    constexpr int kEarlyFragments = kIsFull                                 ? 0
                                    : C.block_m <= 64 && C.consumers() == 2 ? kSplitFragments
                                                                            : smaller(kSplitFragments, 4);
    const Pair<float> w_scale = w_scales(stage, kTile);
    constexpr bool kHasThem = kTile > 0 && C.block_m <= 64;  // from the first tile
    const auto fetch = [&](auto n8) {
      if (!kHasThem) x_scales_[n8] = x_scales(stage, kSplit * kSplitFragments + n8, w_scale);
    };
    static_for<kEarlyFragments>(fetch);
    wait_for_mma_groups<0>();
    pin(partial_);
    static_for<kSplitFragments>([&](auto n8) {
      if (n8 >= kEarlyFragments) fetch(n8);
      static_for<4>([&](int i) {
        const float x = x_scales_[n8][i % 2];
        const float scale = kW == Scaling::kGroup || kX == Scaling::kNone ? x * w_scale[i / 2] : x;
        float& sum = acc.values[4 * (kSplit * kSplitFragments + n8) + i];
        sum = fmaf(partial_.values[4 * n8 + i], scale, sum);
      });
    });
    pin(acc);
  }

  // Of this thread's two channels. A warpgroup's tiles lie in one block.
  __forceinline__ Pair<float> w_scales(const Stage& stage, int tile) const {
    const int first = Loader::kXScales + wg_k_ * Loader::kWeightRows;
    Pair<float> pair{1.f, 1.f};
    if constexpr (kW == Scaling::kGroup) {
      pair = load_vector<Pair<float>>(&stage.scales[first + (first_tile_ + tile) * kTileN + even_n()]);
    } else if constexpr (kW == Scaling::kBlock) {
      pair[0] = pair[1] = stage.scales[first + (first_tile_ + C.block_n_tiles() % 2 * (work_.n_tile % 2)) / 2];
    }
    return {pair[0] * Decoder::kAccScale, pair[1] * Decoder::kAccScale};
  }

  // Of this thread's two tokens of a quad, times the weight's scale if all its channels share one.
  __forceinline__ Pair<float> x_scales(const Stage& stage, int n8, Pair<float> w_scale) const {
    if constexpr (kX != Scaling::kGroup) return {1.f, 1.f};
    const float* of_fragment = &stage.scales[wg_k_ * Loader::kBlockM + n8 * kFragmentM];
    const auto pair = load_vector<Pair<float>>(reinterpret_cast<const u8*>(of_fragment) + x_scale_offset_);
    return kW == Scaling::kBlock ? Pair<float>{pair[0] * w_scale[0], pair[1] * w_scale[0]} : pair;
  }

  // The two rows' scales meet first: either alone could take a sum out of float32's range.
  __forceinline__ void scale_rows(const Stage& stage, Acc (&acc)[C.wg_n_tiles]) const {
    static_for<C.wg_n_tiles>([&](auto tile) {
      const Pair<float> w_scale = row_scales(tile, kFolds ? thread_anew() / 4 * 2 : even_n());
      static_for<C.fragments()>([&](auto n8) {
        Pair<float> x_scale{1.f, 1.f};
        if constexpr (kX == Scaling::kRow) {
          x_scale = load_vector<Pair<float>>(&stage.scales[n8 * kFragmentM + fragment_column()]);
        }
        static_for<4>([&](int i) { acc[tile].values[4 * n8 + i] *= x_scale[i % 2] * w_scale[i / 2]; });
      });
    });
  }

  // What follows from this is worked out here, and not kept in registers from before a loop.
  static u32 thread_anew() {
    u32 thread = warpgroup_thread();
    return hold(thread), thread;
  }

  int valid_m() const { return min(work_.end_m - work_.first_m, C.block_m); }
  Pair<float> row_scales(int tile, int n = even_n()) const {
    return load_vector<Pair<float>>(loader_.row_scale(problem_, work_, first_tile_ + tile, n));
  }

  const Loader& loader_;
  const Problem& problem_;
  const Work& work_;
  int first_tile_, wg_k_;
  typename Decoder::Tile::FragmentOffset fragment_offset_ = warpgroup_thread();
  u32 x_scale_offset_ = fragment_column() * sizeof(float);
  Pair<float> x_scales_[kSplitFragments] = {};
  Decoder decoders_[C.wg_n_tiles];
  typename Decoder::Tile::PackedFragment packed_[kGroupTiles];
  Vector<Fragment, Decoder::kSlices> fragments_[C.wg_n_tiles][kGroupTiles] = {};
  Accumulator<C.block_m / C.m_splits> partial_;
};

}  // namespace jbs::sm90
