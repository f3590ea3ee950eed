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
class PromotingMainloop {
  using Decoder = typename Loader::Decoder;
  using Stage = typename Loader::Stage;
  using Ring = typename Loader::Ring::Consumer;
  using Sums = Accumulator<C.tokens>;
  static constexpr Scaling kX = Loader::kX, kW = Loader::kW;
  static_assert(C.depth == kGroupTiles);

 public:
  static constexpr float kSumScale = 1.f;
  static constexpr bool kScalesRows = true;

  __forceinline__ static void multiply(const Loader& loader, Ring& ring, Sums (&sums)[C.group_tiles],
                                       const Problem& problem, const Work& work, int channel_group, int k_group) {
    static_for<C.group_tiles>([&](int tile) { sums[tile] = {}; });
    if (work.first_step >= work.end_step) return;

    PromotingMainloop self(loader, problem, work, channel_group, k_group);
    if (!self.add_exactly_if_deep(ring, sums)) {
      self.add_steps(ring, sums);
      self.scale_rows(ring.acquire(/*advances=*/false), sums);
    }
    if constexpr (kX == Scaling::kRow) __threadfence_block();  // an arrival can overtake the loads of those scales
    ring.release_current();
  }

  // A ragged kernel has the exact loop only once.
  __forceinline__ static bool needs_widest(const Loader& loader, const Ring& ring, const Problem& problem,
                                           const Work& work, int channel_group) {
    if constexpr (!kMayBeDeep) return false;
    return work.first_step < work.end_step &&
           PromotingMainloop(loader, problem, work, channel_group, 0).has_deep_rows(ring);
  }

 private:
  static constexpr int kBandQuads = C.quads() / C.bands, kLast = C.group_tiles * C.bands - 1;
  static constexpr bool kIsExpanded = kSame<Decoder, ExpandedDecoder<kE4m3>>;
  static constexpr bool kIsInPlace = kIsExpanded || kSame<Decoder, InPlaceDecoder<kE4m3>>;
  static constexpr bool kFolds = Decoder::kSlices == 2 && !kIsInPlace;
  static constexpr bool kMayBeDeep = kFolds || kIsExpanded;  // MX activations only ever meet MX weights
  // The exact loop's MMAs are short, to leave registers for its scales.
  static constexpr int kExactTokens = C.tokens % 64 == 0 ? 64 : C.tokens / C.bands;
  // Whether the sums leave no registers to spare, and whether they leave plenty.
  static constexpr bool kIsFull = C.tokens * C.group_tiles >= (C.consumers() == 4 ? 64 : 256);
  static constexpr bool kIsRoomy = !kIsFull && C.tokens * C.group_tiles <= 128;

  __forceinline__ PromotingMainloop(const Loader& loader, const Problem& problem, const Work& work, int channel_group,
                                    int k_group)
      : loader_(loader), problem_(problem), work_(work), first_tile_(channel_group * C.group_tiles), k_group_(k_group) {
    if constexpr (kFolds) {
      static_for<C.group_tiles>([&](int tile) { decoders_[tile] = Decoder(row_scales(tile)); });
    } else {
      prefetch_to_l1(loader.row_scale(problem, work, first_tile_, even_channel()));
    }
  }

  // Deep rows take a loop of their own, since branches around rare code slow the usual one. Each warp looks at all of
  // the warpgroup's rows, so that they agree. A copy of the ring looks ahead to the first stage's token scales.
  __forceinline__ bool has_deep_rows(Ring ring) const {
    bool is_found = false;
    static_for<C.group_tiles>([&](int tile) {
      const Pair<float> scales = row_scales(tile, threadIdx.x % 32 * 2);
      static_for<2>([&](int i) { is_found |= is_deep(scales[i]) || (kX == Scaling::kGroup && is_tiny(scales[i])); });
    });
    if constexpr (Loader::kIsXFolded) {
      const Stage& first = ring.acquire();
      static_for<ceil_div(C.tokens, 32)>(
          [&](int i) { is_found |= is_deep(first.scales[min(32 * i + int(threadIdx.x % 32), tokens() - 1)]); });
    }
    return __any_sync(~0u, is_found);
  }

  // Each half of a group is decoded while MMAs that use the other run. A step's last MMAs are awaited in the next turn
  // of the loop: within one turn, ptxas would move that wait ahead of the decoding.
  __forceinline__ void add_steps(Ring& ring, Sums (&sums)[C.group_tiles]) {
    if constexpr (kIsRoomy) hold(seat_.codes), hold(seat_.scales), hold(token_bytes_);
    const Stage *stage = nullptr, *next = nullptr;
    // Left unset, it would hold its registers in the other loops too. See `decodes_in`.
    if constexpr (C.is_ragged() || kMayBeDeep) partial_ = {}, pin(partial_);
    if constexpr (C.looks_ahead) next = &ring.acquire(), fetch(*next, 0), decode(0, 0);
#pragma unroll 1
    for (int step = work_.first_step; step < work_.end_step; ++step) {
      if (step > work_.first_step) {
        promote<kLast>(*stage, sums);
        C.looks_ahead ? ring.release_previous(/*exists=*/true) : ring.release_current();
      }
      stage = C.looks_ahead ? next : &ring.acquire();
      if constexpr (!C.looks_ahead) fetch(*stage, 0), decode(0, 0);
      static_for<kLast + 1>([&](auto i) {
        constexpr int kTile = i.value / C.bands, kBand = i.value % C.bands, kNextTile = (kTile + 1) % C.group_tiles;
        constexpr bool kPrepares = !kIsInPlace && (C.looks_ahead || kNextTile > 0);
        start<0>(*stage, kTile, kBand);
        if (kBand == 0 && (kNextTile > 0 || decodes_in<C>(step, problem_))) decode(kTile, 1);
        start<1>(*stage, kTile, kBand);
        if constexpr (kPrepares && kBand == 0) {
          if constexpr (kNextTile == 0) next = &ring.acquire(/*advances=*/step + 1 < work_.end_step);
          fetch(kNextTile == 0 ? *next : *stage, kNextTile);
        }
        if constexpr (kPrepares && kBand + 1 == C.bands) wait_for_mma_groups<1>(), decode(kNextTile, 0);
        if constexpr (i.value < kLast) promote<i.value>(*stage, sums);
      });
    }
    promote<kLast>(*stage, sums);
  }

  __forceinline__ bool add_exactly_if_deep(Ring& ring, Sums (&sums)[C.group_tiles]) {
    if constexpr (C.tokens == Loader::kTokens && kMayBeDeep) {
      if (!has_deep_rows(ring)) return false;
#pragma unroll 1
      for (int step = work_.first_step; step < work_.end_step; ++step) {
        add_exactly(ring.acquire(), step, sums);
        ring.release_current(/*is_done=*/step + 1 < work_.end_step);
      }
      return true;
    }
    return false;
  }

  // The scales here are whole, so those of the rows do not apply afterwards.
  __forceinline__ void add_exactly(const Stage& stage, int step, Sums (&sums)[C.group_tiles]) {
    const int width = C.width(C.width_index(tokens())), first_block = (step * C.k_groups + k_group_) * kGroupBlocks;
    const Descriptor activations(Loader::activations(stage, width, k_group_));
#pragma unroll 1
    for (int block = 0; block < kGroupBlocks; ++block) {
      const ColumnValues<C.tokens> by_token(
          [&](int token) { return token_scale(stage, min(token, tokens() - 1), first_block + block); });
      static_for<C.group_tiles>([&](auto tile) {
        const auto [operand, channels] = unfolded(stage, tile, block, first_block);
        static_for<C.tokens / kExactTokens>([&](auto run) {
          // This branch also keeps ptxas from starting several MMAs at once, for which there are no registers.
          if (run * kExactTokens >= tokens()) return;
          Accumulator<kExactTokens> partial{};
          pin(partial), begin_mma_group();
          mma<false>(partial, operand, activations.swizzled(run * kExactTokens * kPanelBytes + block * kSliceBytes));
          commit_mma_group(), wait_for_mma_groups<0>(), pin(partial);
          static_for<2 * partial.kQuads>([&](int n) {
            const int quad = run * partial.kQuads + n / 2;
            const float token = by_token.at(quad, n % 2);
            static_for<2>([&](int channel) {
              const int i = 2 * channel + n % 2;
              float& sum = sums[tile].values[4 * quad + i];
              sum = fmaf(partial.values[n / 2 * 4 + i], token * channels[channel], sum);
            });
          });
          pin(sums[tile]);
        });
      });
    }
  }

  __forceinline__ float token_scale(const Stage& stage, int token, int block) const {
    const float scale = stage.scales[(kX == Scaling::kGroup ? k_group_ * Loader::kTokens : 0) + token];
    if (!Loader::kIsXFolded || !is_deep(scale)) return scale;
    return loader_.x_blocks.at(work_.batch * problem_.x_is_batched, work_.token + token, block);
  }

  // One block of a tile of weights as an MMA's operand, and the scales of this thread's two channels.
  __forceinline__ auto unfolded(const Stage& stage, int tile, int block, int first_block) const {
    const u32 thread = thread_anew(), channel = thread / 4 * 2;
    struct {
      Conditional<kIsInPlace, u64, Fragment> operand;
      Pair<float> channels;
    } own{{}, row_scales(tile, channel)};
    const auto& half = weights(stage, tile, block / 2);
    if constexpr (kIsInPlace) {
      own.operand = Descriptor(&half).in_pieces(block % 2);
      static_for<2>([&](int i) {
        const int row = loader_.weight_row(problem_, work_, first_tile_ + tile, channel + i);
        if (is_deep(own.channels[i])) own.channels[i] = loader_.w_blocks.at(work_.matrix, row, first_block + block);
      });
    } else {
      const auto [fragment, bytes] = Decoder(own.channels).unfold(half.share(thread), block % 2);
      own.operand = fragment, own.channels = {widen(float8_e8m0fnu{u8(bytes[0])}), widen(float8_e8m0fnu{u8(bytes[1])})};
      pin(own.operand);
    }
    return own;
  }

  __forceinline__ void fetch(const Stage& stage, int tile) {
    if constexpr (!kIsInPlace) {
      static_for<kGroupTiles>([&](int half) { shares_[half] = weights(stage, tile, half).share(seat_); });
    }
  }

  __forceinline__ const auto& weights(const Stage& stage, int tile, int half) const {
    return stage.weights[Loader::weight_index(first_tile_ + tile, k_group_ * C.depth + half)];
  }

  __forceinline__ void decode(int tile, int half) {
    if constexpr (kFolds) {
      fragments_[tile][half] = decoders_[tile].decode(shares_[half]);
    } else if constexpr (!kIsInPlace) {
      static_for<Decoder::kSlices>(
          [&](int slice) { fragments_[tile][half][slice] = Decoder::decode(shares_[half], slice); });
    }
    if constexpr (!kIsInPlace) static_for<Decoder::kSlices>([&](int slice) { pin(fragments_[tile][half][slice]); });
  }

  template <int kHalf>
  __forceinline__ void start(const Stage& stage, int tile, int band) {
    const Descriptor activations(Loader::activations(stage, C.tokens, k_group_));
    if (kHalf == 0 || !kIsInPlace) begin_mma_group();
    static_for<Decoder::kSlices * Loader::kTerms>([&](auto i) {
      constexpr bool kAdds = kHalf > 0 || i.value > 0;
      const int slice = i / Loader::kTerms, rows = band * kBandQuads * kQuadTokens * kPanelBytes;
      const int offset = Loader::activation_offset(C.tokens, kHalf, slice, i % Loader::kTerms);
      const u64 tokens = activations.swizzled(rows + offset);
      if constexpr (kIsInPlace) {
        mma<kAdds>(partial_, Descriptor(&weights(stage, tile, kHalf)).in_pieces(slice), tokens);
      } else {
        mma<kAdds>(partial_, fragments_[tile][kHalf][slice], tokens);
      }
    });
    if (kHalf == 1 || !kIsInPlace) commit_mma_group();
  }

  template <int kIndex>
  __forceinline__ void promote(const Stage& stage, Sums (&tiles)[C.group_tiles]) {
    constexpr int kTile = kIndex / C.bands, kBand = kIndex % C.bands;
    Sums& sums = tiles[kTile];
    // A few token scales are fetched while the MMAs run, where registers allow. Many would hold up the sums.
    constexpr int kEarlyQuads = kIsFull                                ? 0
                                : C.tokens <= 64 && C.consumers() == 2 ? kBandQuads
                                                                       : smaller(kBandQuads, 4);
    const Pair<float> channels = channel_scales(stage, kTile);
    constexpr bool kHasThem = kTile > 0 && C.tokens <= 64;  // from the first tile
    const auto fetch = [&](auto quad) {
      if (!kHasThem) tokens_[quad] = token_scales(stage, kBand * kBandQuads + quad, channels);
    };
    static_for<kEarlyQuads>(fetch);
    wait_for_mma_groups<0>();
    pin(partial_);
    static_for<kBandQuads>([&](auto quad) {
      if (quad >= kEarlyQuads) fetch(quad);
      static_for<4>([&](int i) {
        const float token = tokens_[quad][i % 2];
        const float scale = kW == Scaling::kGroup || kX == Scaling::kNone ? token * channels[i / 2] : token;
        float& sum = sums.values[4 * (kBand * kBandQuads + quad) + i];
        sum = fmaf(partial_.values[4 * quad + i], scale, sum);
      });
    });
    pin(sums);
  }

  // Of this thread's two channels. A warpgroup's tiles lie in one block.
  __forceinline__ Pair<float> channel_scales(const Stage& stage, int tile) const {
    const int first = Loader::kTokenScales + k_group_ * Loader::kWeightRows;
    Pair<float> pair{1.f, 1.f};
    if constexpr (kW == Scaling::kGroup) {
      pair = load_vector<Pair<float>>(&stage.scales[first + (first_tile_ + tile) * kTileChannels + even_channel()]);
    } else if constexpr (kW == Scaling::kBlock) {
      pair[0] = pair[1] = stage.scales[first + (first_tile_ + C.channel_tiles() % 2 * (work_.channel_tile % 2)) / 2];
    }
    return {pair[0] * Decoder::kSumScale, pair[1] * Decoder::kSumScale};
  }

  // Of this thread's two tokens of a quad, times the weight's scale if all its channels share one.
  __forceinline__ Pair<float> token_scales(const Stage& stage, int quad, Pair<float> channels) const {
    if constexpr (kX != Scaling::kGroup) return {1.f, 1.f};
    const float* of_quad = &stage.scales[k_group_ * Loader::kTokens + quad * kQuadTokens];
    const auto pair = load_vector<Pair<float>>(reinterpret_cast<const u8*>(of_quad) + token_bytes_);
    return kW == Scaling::kBlock ? Pair<float>{pair[0] * channels[0], pair[1] * channels[0]} : pair;
  }

  // The two rows' scales meet first: either alone could take a sum out of float32's range.
  __forceinline__ void scale_rows(const Stage& stage, Sums (&sums)[C.group_tiles]) const {
    static_for<C.group_tiles>([&](auto tile) {
      const Pair<float> channels = row_scales(tile, kFolds ? thread_anew() / 4 * 2 : even_channel());
      static_for<C.quads()>([&](auto quad) {
        Pair<float> tokens{1.f, 1.f};
        if constexpr (kX == Scaling::kRow) {
          tokens = load_vector<Pair<float>>(&stage.scales[quad * kQuadTokens + first_token()]);
        }
        static_for<4>([&](int i) { sums[tile].values[4 * quad + i] *= tokens[i % 2] * channels[i / 2]; });
      });
    });
  }

  // What follows from this is worked out here, and not kept in registers from before a loop.
  static u32 thread_anew() {
    u32 thread = warpgroup_thread();
    return hold(thread), thread;
  }

  int tokens() const { return min(work_.end_token - work_.token, C.tokens); }
  Pair<float> row_scales(int tile, int channel = even_channel()) const {
    return load_vector<Pair<float>>(loader_.row_scale(problem_, work_, first_tile_ + tile, channel));
  }

  const Loader& loader_;
  const Problem& problem_;
  const Work& work_;
  int first_tile_, k_group_;
  typename Decoder::Tile::Seat seat_ = warpgroup_thread();
  u32 token_bytes_ = first_token() * sizeof(float);
  Pair<float> tokens_[kBandQuads] = {};
  Decoder decoders_[C.group_tiles];
  typename Decoder::Tile::Share shares_[kGroupTiles];
  Vector<Fragment, Decoder::kSlices> fragments_[C.group_tiles][kGroupTiles] = {};
  Accumulator<C.tokens / C.bands> partial_;
};

}  // namespace jbs::sm90
