// The mainloop for many tokens of block FP8. As in promoting.cuh, each group of K is summed from zero and then scaled.
//
// Shared memory's bandwidth limits these kernels, and with tokens as the MMA's N, fetching each thread's 32 token
// scales adds a quarter to the traffic. Here tokens are the MMA's rows, so a thread needs two. The sums are turned
// round once, at the end, unless unturned.cuh takes them as they are.
#pragma once

#include "common/format/decode_fp8.cuh"
#include "sm90/matmul/loader.cuh"

namespace jbs::sm90 {

template <Config C, class Loader>
class TransposedMainloop {
  static constexpr int kRows = 64, kColumns = 128;  // of one MMA
  static constexpr int kBands = C.tokens / kRows;
  static_assert(C.tokens % kRows == 0 && C.group_tiles * kTileChannels == kColumns && C.depth == kGroupTiles);
  static constexpr bool kIsExpanded = kSame<typename Loader::Decoder, ExpandedDecoder<kE4m3>>;
  static_assert(Loader::kX == Scaling::kGroup && (kIsExpanded || Loader::kW == Scaling::kBlock));

  using Stage = typename Loader::Stage;
  using Tile = typename Loader::Tile;
  using Band = Accumulator<kColumns>;

 public:
  static constexpr float kSumScale = 1.f;
  static constexpr bool kScalesRows = false;

  __forceinline__ static void multiply(const Loader& loader, typename Loader::Ring::Consumer& ring,
                                       Accumulator<C.tokens> (&sums)[C.group_tiles], const Problem& problem,
                                       const Work& work, int channel_group, int k_group) {
    static_for<C.group_tiles>([&](int tile) { sums[tile] = {}; });
    if (work.first_step >= work.end_step) return;

    const int first_tile = Loader::weight_index(channel_group * C.group_tiles, k_group * C.depth);
    Band bands[kBands] = {}, partial;
    if constexpr (C.is_ragged()) partial = {};  // see `decodes_in`
    const Stage* stage = &ring.acquire();
    int step = work.first_step;
    if constexpr (kIsExpanded) {
      const Channels channels{loader, problem, work, channel_group * C.group_tiles};
#pragma unroll 1
      for (const int end = channels.has_deep_rows() ? work.end_step : step; step < end; ++step) {
        add_exactly(*stage, channels, step * C.k_groups + k_group, first_tile, k_group, bands, partial);
        stage = &ring.acquire(step + 1 < end);
        ring.release_previous(step + 1 < end);
      }
    }
    Pair<float> scales = band_scales(*stage, 0, channel_group, k_group);
#pragma unroll 1
    for (; step < work.end_step; ++step) {
      const bool has_next = step + 1 < work.end_step;
      static_for<kBands>([&](int band) {
        start(partial, Descriptor(Loader::activations(*stage, C.tokens, k_group) + band * kRows * kPanelBytes),
              Descriptor(&stage->weights[first_tile]));
        if (band + 1 == kBands) stage = &ring.acquire(has_next);
        const Pair<float> next_scales = band_scales(*stage, (band + 1) % kBands, channel_group, k_group);
        wait_for_mma_groups<0>();
        pin(partial);
        if (band + 1 == kBands) ring.release_previous(has_next);
        float* values = bands[band].values;
        static_for<kColumns / 2>([&](int i) { values[i] = fmaf(partial.values[i], scales[i / 2 % 2], values[i]); });
        pin(bands[band]);
        scales = next_scales;
      });
    }

    if constexpr (C.skips_turn) {
      static_for<kBands * kColumns / 2>(
          [&](int i) { sums[i / 32 % 2].values[i / 64 * 32 + i % 32] = bands[i / 64].values[i % 64]; });
    } else {  // no other warpgroup reads these weights, so their place is free
      turn(bands, sums, (float*)&stage->weights[first_tile], channel_group * C.k_groups + k_group);
      fence_for_copy_engine();
    }
    ring.release_current();
  }

 private:
  // A warpgroup's channels of an expanded weight.
  struct Channels {
    const Loader& loader;
    const Problem& problem;
    const Work& work;
    int first_tile;

    float row_scale(u32 channel) const {
      return *loader.row_scale(problem, work, first_tile + channel / kTileChannels, channel % kTileChannels);
    }
    bool has_deep_rows() const {
      bool is_found = false;
      static_for<kColumns / 32>([&](int i) { is_found |= is_deep(row_scale(32 * i + threadIdx.x % 32)); });
      return __any_sync(~0u, is_found);
    }

    // These are relative to the rows' scales, which the epilogue applies. A deep row's is -1.
    ColumnValues<kColumns> block_scales(int block) const {
      return ColumnValues<kColumns>([&](u32 column) {
        const u32 channel = column / 16 * 16 + column % 8 * 2 + column / 8 % 2;  // as in `turn`
        const int row = loader.weight_row(problem, work, first_tile + channel / kTileChannels, channel % kTileChannels);
        return is_deep(row_scale(channel)) ? -loader.w_blocks.at(work.matrix, row, block) : 1;
      });
    }
  };

  __forceinline__ static void add_exactly(const Stage& stage, const Channels& channels, int group, int first_tile,
                                          int k_group, Band (&bands)[kBands], Band& partial) {
    const u8* activations = Loader::activations(stage, C.tokens, k_group);
    const Descriptor weights(&stage.weights[first_tile]);
#pragma unroll 1
    for (int block = 0; block < kGroupBlocks; ++block) {
      const auto by_channel = channels.block_scales(group * kGroupBlocks + block);
      static_for<kBands>([&](auto band) {
        start<1>(partial, Descriptor(activations + band * kRows * kPanelBytes), weights, block);
        wait_for_mma_groups<0>(), pin(partial);
        const Pair<float> tokens = band_scales(stage, band, 0, k_group);
        static_for<kColumns / 4>([&](int n) {
          const float channel = by_channel.at(n / 2, n % 2);
          static_for<2>([&](int half) {
            const int i = n / 2 * 4 + 2 * half + n % 2;
            bands[band].values[i] = fmaf(partial.values[i], tokens[half] * channel, bands[band].values[i]);
          });
        });
        pin(bands[band]);
      });
    }
  }

  static Pair<float> band_scales(const Stage& stage, int band, int channel_group, int k_group) {
    const float block =
        kIsExpanded ? 1 : stage.scales[Loader::kTokenScales + k_group * Loader::kWeightRows + channel_group];
    const float* tokens = &stage.scales[k_group * Loader::kTokens + band * kRows + first_row()];
    return {tokens[0] * block, tokens[8] * block};
  }

  template <int kSlices = kGroupBlocks>
  __forceinline__ static void start(Band& partial, Descriptor activations, Descriptor weights, int first_slice = 0) {
    pin(partial);
    begin_mma_group();
    static_for<kSlices>([&](auto i) {
      const int slice = first_slice + i;
      mma<(i.value > 0)>(partial, activations.swizzled(slice * kSliceBytes),
                         weights.in_pieces(slice % 2, slice / 2 * C.group_tiles * sizeof(Tile)));
    });
    commit_mma_group();
  }

  // In each round every warp hands over one quad of tokens, through a buffer of [32 tokens][128 channels].
  __forceinline__ static void turn(const Band (&bands)[kBands], Accumulator<C.tokens> (&sums)[C.group_tiles],
                                   float* buffer, int consumer) {
    const auto at = [&](int token, int channel) {
      const int skew = (token / 2 * 8 + token % 2 * 16) % 32;  // spares both sides any bank conflict
      return &buffer[token * kColumns + channel / 32 * 32 + (channel % 32 ^ skew)];
    };
    const int token = warpgroup_thread() / 4, lane = threadIdx.x % 4;
    static_for<2 * kBands>([&](int round) {
      const int band = round / 2, half = round % 2;
      sync_warpgroup(consumer);
      // A tile's rows alternate by eights between its even channels and its odd ones.
      static_for<kColumns / 16>([&](int i) {
        const float* values = &bands[band].values[8 * i + 2 * half];
        store_vector(at(token, 16 * i + 4 * lane), Vector<float, 4>{values[0], values[4], values[1], values[5]});
      });
      sync_warpgroup(consumer);
      static_for<16>([&](int i) {
        const int warp = i / 4, tile = i / 2 % 2, second = i % 2, quad = 8 * band + 2 * warp + half;
        const auto pair = load_vector<Pair<float>>(at(first_token() + second, even_channel()) +
                                                   warp * kQuadTokens * kColumns + tile * kTileChannels);
        sums[tile].values[4 * quad + second] = pair[0], sums[tile].values[4 * quad + 2 + second] = pair[1];
      });
    });
    static_for<C.group_tiles>([&](int tile) { pin(sums[tile]); });
  }

  // Barriers up to 12 are the reduction's and the writers'.
  static void sync_warpgroup(int consumer) { sync_threads(13 + consumer, kWarpgroupThreads); }
  static_assert(C.consumers() <= 3);
};

}  // namespace jbs::sm90
