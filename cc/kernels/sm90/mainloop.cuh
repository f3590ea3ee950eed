// The mainloop for bfloat16 activations: the producer copies packed weights and activations into the
// ring, and each consumer warpgroup decodes its weights in registers while its previous MMAs run.
#pragma once

#include "sm90/config.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

namespace jbs::sm90 {

template <Config C, class Decoder>
struct Mainloop {
  using Tile = typename Decoder::Tile;

  struct Stage {
    ActivationTile<C.tokens> activations[C.stage_tiles()];
    Tile weights[C.channel_tiles()][C.stage_tiles()];
  };
  using Ring = Pipeline<Stage, C.stages>;

  static void load(typename Ring::Producer& ring, const TensorMap& x, const Tile* tiles, const Problem& problem,
                   const Work& work) {
    const CachePolicy policy = CachePolicy::choose(/*read_once=*/problem.tokens <= C.tokens);
    const Tile* rows[C.channel_tiles()];
#pragma unroll
    for (int i = 0; i < C.channel_tiles(); ++i) {
      // Past the last channel any tile will do: the writer drops those results.
      const int row = min(work.channel_tile + i, problem.channel_tiles() - 1);
      rows[i] = tiles + (u64(work.batch) * problem.channel_tiles() + row) * problem.k_tiles;
    }
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step) {
      ring.produce(sizeof(Stage::activations) + sizeof(Stage::weights), [&](Stage& stage, Barrier& barrier) {
        const int k_tile = step * C.stage_tiles();
        load_weights(stage, rows, k_tile, problem.k_tiles, barrier, policy);
        x.load(stage.activations, {0, work.token, k_tile, work.batch * problem.x_is_batched}, barrier);
      });
    }
  }

  __forceinline__ static void multiply(typename Ring::Consumer& ring, Accumulator<C.tokens> (&sums)[C.group_tiles],
                                       const Work& work, int channel_group, int k_group) {
#pragma unroll
    for (auto& tile_sums : sums) tile_sums = {}, pin(tile_sums);
    if (work.first_step == work.end_step) return;

#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step) {
      const Stage& stage = ring.acquire();
      const Descriptor activations(&stage.activations[k_group * C.depth]);
      const auto load_share = [&](int i) {
        const Tile* row = stage.weights[channel_group * C.group_tiles + i % C.group_tiles];
        return row[k_group * C.depth + i / C.group_tiles].share(warpgroup_thread());
      };
      typename Tile::Share next = load_share(0);
      static_for<kShares>([&](auto i) {
        const typename Tile::Share share = next;
        if constexpr (i + 1 < kShares) next = load_share(i + 1);
#pragma unroll
        for (int slice = 0; slice < kTileSlices; slice += kGroupSlices) {
          multiply_slices(sums[i % C.group_tiles], share, activations, i / C.group_tiles, slice);
          // One group stays in flight, so the first wait of a step retires the previous step.
          wait_for_mma_groups<1>();
          if (i == 0 && slice == 0) ring.release_previous(/*exists=*/step != work.first_step);
        }
      });
    }

    wait_for_mma_groups<0>();
#pragma unroll
    for (auto& tile_sums : sums) pin(tile_sums);
    ring.release_current();
  }

 private:
  static constexpr int kShares = C.group_tiles * C.depth;  // weight tiles that a warpgroup takes from a stage
  // Groups of MMAs alternate between two sets of operand registers, so a step needs an even number.
  static constexpr int kGroupSlices = kShares % 2 == 0 ? kTileSlices : kTileSlices / 2;

  __forceinline__ static void multiply_slices(Accumulator<C.tokens>& sums, const typename Tile::Share& share,
                                              Descriptor activations, int k_tile, int first_slice) {
    Fragment weights[kGroupSlices];
#pragma unroll
    for (int i = 0; i < kGroupSlices; ++i) weights[i] = Decoder::decode(share, first_slice + i), pin(weights[i]);
    begin_mma_group();
#pragma unroll
    for (int i = 0; i < kGroupSlices; ++i) {
      const int offset = k_tile * sizeof(ActivationTile<C.tokens>) + (first_slice + i) * kSliceDepth * sizeof(bfloat16);
      mma(sums, weights[i], activations.at(offset));
    }
    commit_mma_group();
  }

  static void load_weights(Stage& stage, const Tile* const (&rows)[C.channel_tiles()], int k_tile, int k_tiles,
                           Barrier& barrier, CachePolicy policy) {
    if (k_tile + C.stage_tiles() <= k_tiles) {
#pragma unroll
      for (int i = 0; i < C.channel_tiles(); ++i) {
        load_bytes(stage.weights[i], rows[i] + k_tile, sizeof(stage.weights[i]), barrier, policy);
      }
      return;
    }
    // Past the end of K the activations are zero, but stale shared memory could decode to infinity.
    // Every prepared tile decodes to finite values, so the last one is repeated.
#pragma unroll 1
    for (int k = 0; k < C.stage_tiles(); ++k) {
#pragma unroll
      for (int i = 0; i < C.channel_tiles(); ++i) {
        load_bytes(&stage.weights[i][k], rows[i] + min(k_tile + k, k_tiles - 1), sizeof(Tile), barrier, policy);
      }
    }
  }
};

}  // namespace jbs::sm90
