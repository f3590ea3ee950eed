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

// E4M3 under float32 scales needs no decoding: the MMA reads it from shared memory.
template <Encoding E>
struct InPlaceDecoder : Fp8Decoder {
  using Tile = jbs::Tile<E.bits, 0>;
};

template <Config C, class Loader>
class PromotingMainloop {
  using Decoder = typename Loader::Decoder;
  using Stage = typename Loader::Stage;
  using Sums = Accumulator<C.tokens>;
  static constexpr Scaling kX = Loader::kX, kW = Loader::kW;
  static_assert(C.depth % kGroupTiles == 0);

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
#pragma unroll 1
    for (int step = work.first_step;;) {
      const Stage& stage = ring.acquire();
      self.multiply_stage(stage, sums);
      const bool is_last = ++step == work.end_step;
      if (is_last) self.scale_rows(stage, sums);
      // Not before the scales are used: an arrival can overtake their loads.
#pragma unroll
      for (auto& tile_sums : sums) pin(tile_sums);
      __syncwarp(), ring.release_current();
      if (is_last) break;
    }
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

  // Tiles are visited by group of K, then by channel, then by half of the group.
  struct Visit {
    int group, tile, half;

    constexpr Visit(int index)
        : group(index / kGroupTiles / C.group_tiles),
          tile(index / kGroupTiles % C.group_tiles),
          half(index % kGroupTiles) {}
    constexpr int k_tile() const { return group * kGroupTiles + half; }
  };

  __forceinline__ void multiply_stage(const Stage& stage, Sums (&sums)[C.group_tiles]) {
    constexpr int kVisits = C.group_tiles * C.depth;
    const Descriptor activations(&stage.activations[k_group_ * (Loader::kActivationTiles / C.k_groups)]);
    Pair<float> held[larger(kHeldQuads, 1)];
    auto weights = operands(stage, 0);
    static_for<kVisits>([&](auto index) {
      constexpr Visit at(index.value);
      begin_mma_group();
      static_for<Decoder::kSlices * Loader::kTerms>([&](auto i) {
        const int slice = i / Loader::kTerms,
                  offset = Loader::activation_offset(at.k_tile(), slice, i % Loader::kTerms);
        mma<(at.half > 0 || i.value > 0)>(partial_, weights[slice], activations.swizzled(offset));
      });
      commit_mma_group();

      if constexpr (index + 1 < kVisits) {
        if constexpr (at.half > 0 && !kIsInPlace) wait_for_mma_groups<1>();  // frees the first half's registers
        weights = operands(stage, index + 1);
      }
      if constexpr (at.half + 1 == kGroupTiles) {
        const int group = k_group_ * (C.depth / kGroupTiles) + at.group;
        const Pair<float> channels = channel_scales(stage, group, at.tile);
        if constexpr (at.tile == 0) {
          static_for<kHeldQuads>([&](int quad) { held[quad] = token_scales(stage, group, quad, channels); });
          if (kDamps && is_damped_) [[unlikely]] {
            asm volatile("");
            static_for<kHeldQuads>(
                [&](int quad) { held[quad] = {held[quad][0] * kDamping, held[quad][1] * kDamping}; });
          }
        }
        wait_for_mma_groups<0>();
        pin(partial_);
        static_for<C.quads()>([&](auto quad) {
          Pair<float> tokens =
              quad < kHeldQuads ? held[smaller(quad, kHeldQuads)] : token_scales(stage, group, quad, channels);
          if (kDamps && quad >= kHeldQuads && is_damped_) tokens = {tokens[0] * kDamping, tokens[1] * kDamping};
          static_for<4>([&](int i) {
            const float scale =
                kW == Scaling::kGroup || kX == Scaling::kNone ? tokens[i % 2] * channels[i / 2] : tokens[i % 2];
            float& sum = sums[at.tile].values[4 * quad + i];
            sum = fmaf(partial_.values[4 * quad + i], scale, sum);
          });
        });
        pin(sums[at.tile]);
      }
    });
  }

  __forceinline__ auto operands(const Stage& stage, Visit at) const {
    const auto& tile = stage.weights[first_tile_ + at.tile][k_group_ * C.depth + at.k_tile()];
    if constexpr (kIsInPlace) {
      const Descriptor weights(&tile);
      return Pair<u64>{weights.in_pieces(0), weights.in_pieces(1)};
    } else {
      const auto share = tile.share(warpgroup_thread());
      Vector<Fragment, Decoder::kSlices> fragments;
      if constexpr (kFolds) {
        fragments = decoders_[at.tile].decode(share);
      } else {
        static_for<Decoder::kSlices>([&](int slice) { fragments[slice] = Decoder::decode(share, slice); });
      }
      static_for<Decoder::kSlices>([&](int slice) { pin(fragments[slice]); });
      return fragments;
    }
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
  Sums partial_;
};

}  // namespace jbs::sm90
