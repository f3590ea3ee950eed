// The mainloop with a second accumulator. The tensor cores sum one group of 128 of K from zero, and ordinary
// float32 arithmetic scales that and adds it to the sums. Float32 block scales need this, and so do 8-bit MMAs, which
// keep only about 13 bits of a running sum.
//
// A warpgroup waits for each group's MMAs, so the tensor cores are kept busy by the other warpgroups.
#pragma once

#include "common/decoders.cuh"
#include "common/fp8_decoders.cuh"
#include "sm90/loader.cuh"

namespace jbs::sm90 {

template <bool kFirst, class First, class Second>
auto choose_type() {
  if constexpr (kFirst)
    return First{};
  else
    return Second{};
}
template <bool kFirst, class First, class Second>
using Choice = decltype(choose_type<kFirst, First, Second>());

template <Config C, class Loader>
class PromotingMainloop {
  using Decoder = typename Loader::Decoder;
  using Stage = typename Loader::Stage;
  using Sums = Accumulator<C.tokens>;
  static constexpr Scaling kX = Loader::kX, kW = Loader::kW;
  static_assert(C.depth == kGroupTiles);

 public:
  static constexpr float kSumScale = 1.f;
  static constexpr bool kScalesRows = true;

  __forceinline__ static void multiply(const Loader& loader, typename Loader::Ring::Consumer& ring,
                                       Sums (&sums)[C.group_tiles], const Problem& problem, const Work& work,
                                       int channel_group, int k_group) {
#pragma unroll
    for (auto& tile_sums : sums) tile_sums = {};
    if (work.first_step == work.end_step) return;

    PromotingMainloop self(loader, problem, work, channel_group, k_group);
    const Stage* stage = &ring.acquire();
    if constexpr (C.mode > 0) self.fetch(*stage, 0);
    if constexpr (C.mode == 1 || C.mode == 2) self.decode(0, 0);
    if constexpr (C.mode == 2) self.decode(0, 1);
#pragma unroll 1
    for (int step = work.first_step;;) {
      const bool is_last = ++step == work.end_step;
      const Stage* next = stage;
      static_for<C.group_tiles>([&](auto tile) {
        constexpr int kNext = (tile.value + 1) % C.group_tiles;
        constexpr bool kAhead = C.mode > 0 || kNext > 0;
        if constexpr (C.mode == 0 && tile == 0) self.fetch(*stage, 0), self.decode(0, 0);
        if constexpr (C.mode == 3) self.decode(tile, 0), self.decode(tile, 1);
        self.template start<0>(*stage);
        if constexpr (C.mode < 2) self.decode(tile, 1);
        self.template start<1>(*stage);
        if (C.mode > 0 && kNext == 0 && !is_last) next = &ring.acquire();
        if constexpr (kAhead) self.fetch(*next, kNext);
        if constexpr (kAhead && C.mode < 2) {
          if constexpr (!kIsInPlace) wait_for_mma_groups<1>();
          self.decode(kNext, 0);
        }
        if constexpr (C.mode == 2) {
          const auto a = self.operands(kNext, 0), b = self.operands(kNext, 1);
          self.template promote<tile.value>(*stage, sums[tile]);
          self.weights_[0] = a, self.weights_[1] = b;
          for (auto& half : self.weights_) static_for<Decoder::kSlices>([&](int slice) { pin(half[slice]); });
        } else {
          self.template promote<tile.value>(*stage, sums[tile]);
        }
      });
      if (is_last) break;
      // Not before the scales are used: an arrival can overtake their loads.
      __syncwarp();
      if constexpr (C.mode > 0)
        ring.release_previous(true), stage = next;
      else
        ring.release_current(), stage = &ring.acquire();
    }
    self.scale_rows(*stage, sums);
#pragma unroll
    for (auto& tile_sums : sums) pin(tile_sums);
    __syncwarp(), ring.release_current();
  }

 private:
  static constexpr bool kIsInPlace = kSame<Decoder, InPlaceDecoder<kE4m3>>;
  static constexpr bool kFolds = Decoder::kSlices == 2 && !kIsInPlace;
  // Token scales cost as much shared-memory traffic as the activations, so a warpgroup's tiles share what fits in
  // registers. Those are also fetched while the MMAs run.
  static constexpr int kHeldQuads = kX == Scaling::kGroup ? smaller(C.held_quads, C.quads()) : 0;
  // Folded weights are near 2^8 whatever their size. Where that is tiny, large activations would overflow the sums.
  static constexpr bool kDamps = kFolds && kX == Scaling::kGroup;
  static constexpr float kDamping = 0x1p-32f;

  __forceinline__ PromotingMainloop(const Loader& loader, const Problem& problem, const Work& work, int channel_group,
                                    int k_group)
      : loader_(loader), problem_(problem), work_(work), first_tile_(channel_group * C.group_tiles), k_group_(k_group) {
    is_damped_ = kDamps;
    if constexpr (kFolds) {
      static_for<C.group_tiles>([&](int tile) {
        const Pair<float> scales = row_scales(tile);
        decoders_[tile] = Decoder(scales);
        is_damped_ &= !(fmaxf(scales[0], scales[1]) >= kDamping);
      });
    } else {
      prefetch_to_l1(row_scales_address(0));
    }
  }

  // A group of K is two tiles, its halves.
  __forceinline__ void fetch(const Stage& stage, int tile) {
    static_for<kGroupTiles>([&](int half) {
      const auto& weights = stage.weights[Loader::weight_index(first_tile_ + tile, k_group_ * C.depth + half)];
      if constexpr (kIsInPlace) {
        weights_[half] = {Descriptor(&weights).in_pieces(0), Descriptor(&weights).in_pieces(1)};
      } else {
        shares_[half] = weights.share(warpgroup_thread());
      }
    });
  }

  __forceinline__ auto operands(int tile, int half) const {
    Vector<Fragment, Decoder::kSlices> fragments;
    if constexpr (kFolds) {
      fragments = decoders_[tile].decode(shares_[half]);
    } else {
      static_for<Decoder::kSlices>([&](int slice) { fragments[slice] = Decoder::decode(shares_[half], slice); });
    }
    static_for<Decoder::kSlices>([&](int slice) { pin(fragments[slice]); });
    return fragments;
  }
  __forceinline__ void decode(int tile, int half) {
    if constexpr (!kIsInPlace) weights_[half] = operands(tile, half);
  }

  template <int kHalf>
  __forceinline__ void start(const Stage& stage) {
    const Descriptor activations(&stage.activations[k_group_ * (Loader::kActivationTiles / C.k_groups)]);
    if (kHalf == 0 || (C.mode < 2 && !kIsInPlace)) begin_mma_group();
    static_for<Decoder::kSlices * Loader::kTerms>([&](auto i) {
      const int slice = i / Loader::kTerms, offset = Loader::activation_offset(kHalf, slice, i % Loader::kTerms);
      mma<(kHalf > 0 || i.value > 0)>(partial_, weights_[kHalf][slice], activations.swizzled(offset));
    });
    if (kHalf == 1 || (C.mode < 2 && !kIsInPlace)) commit_mma_group();
  }

  template <int kTile>
  __forceinline__ void promote(const Stage& stage, Sums& sums) {
    const Pair<float> channels = channel_scales(stage, k_group_, kTile);
    if constexpr (kTile == 0) {
      static_for<kHeldQuads>([&](int quad) { held_[quad] = token_scales(stage, k_group_, quad, channels); });
    }
    wait_for_mma_groups<0>();
    pin(partial_);
    if (kDamps && is_damped_) [[unlikely]] {
      asm volatile("");
      for (float& value : partial_.values) value *= kDamping;
    }
    static_for<C.quads()>([&](auto quad) {
      const Pair<float> tokens =
          quad < kHeldQuads ? held_[smaller(quad, kHeldQuads)] : token_scales(stage, k_group_, quad, channels);
      static_for<4>([&](int i) {
        const float scale =
            kW == Scaling::kGroup || kX == Scaling::kNone ? tokens[i % 2] * channels[i / 2] : tokens[i % 2];
        sums.values[4 * quad + i] = fmaf(partial_.values[4 * quad + i], scale, sums.values[4 * quad + i]);
      });
    });
    pin(sums);
  }

  // Of this thread's two channels. A warpgroup's tiles lie in one block.
  Pair<float> channel_scales(const Stage& stage, int group, int tile) const {
    const int first = Loader::kTokenScales + group * Loader::kWeightRows;
    Pair<float> pair{1.f, 1.f};
    if constexpr (kW == Scaling::kGroup) {
      pair = load_vector<Pair<float>>(&stage.scales[first + (first_tile_ + tile) * kTileChannels + even_channel()]);
    } else if constexpr (kW == Scaling::kBlock) {
      pair[0] = pair[1] = stage.scales[first + (first_tile_ + C.channel_tiles() % 2 * (work_.channel_tile % 2)) / 2];
    }
    return {pair[0] * Decoder::kSumScale, pair[1] * Decoder::kSumScale};
  }

  // Of this thread's two tokens of a quad, times the weight's scale if all its channels share one.
  static Pair<float> token_scales(const Stage& stage, int group, int quad, Pair<float> channels) {
    if constexpr (kX != Scaling::kGroup) return {1.f, 1.f};
    const auto pair = load_vector<Pair<float>>(&stage.scales[group * C.tokens + quad * kQuadTokens + first_token()]);
    return kW == Scaling::kBlock ? Pair<float>{pair[0] * channels[0], pair[1] * channels[0]} : pair;
  }

  // The two rows' scales meet first: either alone could take a sum out of float32's range.
  __forceinline__ void scale_rows(const Stage& stage, Sums (&sums)[C.group_tiles]) const {
    static_for<C.group_tiles>([&](int tile) {
      Pair<float> channels = row_scales(tile);
      if (kDamps && is_damped_) channels = {channels[0] / kDamping, channels[1] / kDamping};
      static_for<C.quads()>([&](int quad) {
        Pair<float> tokens{1.f, 1.f};
        if constexpr (kX == Scaling::kRow) {
          tokens = load_vector<Pair<float>>(&stage.scales[quad * kQuadTokens + first_token()]);
        }
        static_for<4>([&](int i) { sums[tile].values[4 * quad + i] *= tokens[i % 2] * channels[i / 2]; });
      });
    });
  }

  const float* row_scales_address(int tile) const {
    const int row_tile = min(work_.channel_tile + first_tile_ + tile, problem_.channel_tiles() - 1);
    return loader_.row_scales + (u64(work_.batch) * problem_.channel_tiles() + row_tile) * kTileChannels +
           even_channel();
  }
  Pair<float> row_scales(int tile) const { return load_vector<Pair<float>>(row_scales_address(tile)); }

  const Loader& loader_;
  const Problem& problem_;
  const Work& work_;
  int first_tile_, k_group_;
  bool is_damped_;
  Decoder decoders_[C.group_tiles];
  typename Decoder::Tile::Share shares_[kGroupTiles];
  Vector<Choice<kIsInPlace, u64, Fragment>, Decoder::kSlices> weights_[kGroupTiles];
  Pair<float> held_[larger(kHeldQuads, 1)];
  Sums partial_;
};

}  // namespace jbs::sm90
