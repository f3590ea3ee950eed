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
class Fp8BlockwiseMainloop {
  static constexpr int kRows = 64, kColumns = 128;  // of one MMA
  static constexpr int kMSplits = C.block_m / kRows;
  static_assert(C.block_m % kRows == 0 && C.wg_n_tiles * kTileN == kColumns && C.wg_k_tiles == kGroupTiles);
  static constexpr bool kIsDequantized = kSame<typename Loader::Decoder, DequantizedDecoder<kE4m3>>;
  static_assert(Loader::kX == Scaling::kGroup && (kIsDequantized || Loader::kW == Scaling::kBlock));

  using Stage = typename Loader::Stage;
  using Tile = typename Loader::Tile;
  using SplitAcc = Accumulator<kColumns>;

 public:
  static constexpr float kAccScale = 1.f;
  static constexpr bool kScalesRows = false;

  __forceinline__ static void multiply(const Loader& loader, typename Loader::Pipeline::Consumer& pipeline,
                                       Accumulator<C.block_m> (&acc)[C.wg_n_tiles], const Problem& problem,
                                       const Work& work, int wg_n, int wg_k) {
    static_for<C.wg_n_tiles>([&](int tile) { acc[tile] = {}; });
    if (work.first_step >= work.end_step) return;

    const int first_tile = Loader::weight_index(wg_n * C.wg_n_tiles, wg_k * C.wg_k_tiles);
    SplitAcc splits[kMSplits] = {}, partial;
    if constexpr (C.is_ragged()) partial = {};  // see `decodes_in`
    const Stage* stage = &pipeline.acquire();
    int step = work.first_step;
    if constexpr (kIsDequantized) {
      const WeightRows weight_rows{loader, problem, work, wg_n * C.wg_n_tiles};
#pragma unroll 1
      for (const int end = weight_rows.has_deep_rows() ? work.end_step : step; step < end; ++step) {
        add_exactly(*stage, weight_rows, step * C.warpgroups_k + wg_k, first_tile, wg_k, splits, partial);
        stage = &pipeline.acquire(step + 1 < end);
        pipeline.release_previous(step + 1 < end);
      }
    }
    Pair<float> scales = split_scales(*stage, 0, wg_n, wg_k);
#pragma unroll 1
    for (; step < work.end_step; ++step) {
      const bool has_next = step + 1 < work.end_step;
      static_for<kMSplits>([&](int split) {
        start(partial, Descriptor(Loader::activations(*stage, C.block_m, wg_k) + split * kRows * kSwizzleBytes),
              Descriptor(&stage->weights[first_tile]));
        if (split + 1 == kMSplits) stage = &pipeline.acquire(has_next);
        const Pair<float> next_scales = split_scales(*stage, (split + 1) % kMSplits, wg_n, wg_k);
        wait_for_mma_groups<0>();
        pin(partial);
        if (split + 1 == kMSplits) pipeline.release_previous(has_next);
        float* values = splits[split].values;
        static_for<kColumns / 2>([&](int i) { values[i] = fmaf(partial.values[i], scales[i / 2 % 2], values[i]); });
        pin(splits[split]);
        scales = next_scales;
      });
    }

    if constexpr (C.direct_epilogue) {
      static_for<kMSplits * kColumns / 2>(
          [&](int i) { acc[i / 32 % 2].values[i / 64 * 32 + i % 32] = splits[i / 64].values[i % 64]; });
    } else {  // no other warpgroup reads these weights, so their place is free
      transpose(splits, acc, (float*)&stage->weights[first_tile], wg_n * C.warpgroups_k + wg_k);
      fence_async_proxy();
    }
    pipeline.release_current();
  }

 private:
  // A warpgroup's channels of an expanded weight.
  struct WeightRows {
    const Loader& loader;
    const Problem& problem;
    const Work& work;
    int first_tile;

    float row_scale(u32 n) const { return *loader.row_scale(problem, work, first_tile + n / kTileN, n % kTileN); }
    bool has_deep_rows() const {
      bool is_found = false;
      static_for<kColumns / 32>([&](int i) { is_found |= is_deep(row_scale(32 * i + threadIdx.x % 32)); });
      return __any_sync(~0u, is_found);
    }

    // These are relative to the rows' scales, which the epilogue applies. A deep row's is -1.
    ColumnValues<kColumns> block_scales(int block) const {
      return ColumnValues<kColumns>([&](u32 column) {
        const u32 n = column / 16 * 16 + column % 8 * 2 + column / 8 % 2;  // as in `transpose`
        const int row = loader.weight_row(problem, work, first_tile + n / kTileN, n % kTileN);
        return is_deep(row_scale(n)) ? -loader.w_blocks.at(work.matrix, row, block) : 1;
      });
    }
  };

  __forceinline__ static void add_exactly(const Stage& stage, const WeightRows& weight_rows, int group, int first_tile,
                                          int wg_k, SplitAcc (&splits)[kMSplits], SplitAcc& partial) {
    const u8* activations = Loader::activations(stage, C.block_m, wg_k);
    const Descriptor weights(&stage.weights[first_tile]);
#pragma unroll 1
    for (int block = 0; block < kGroupBlocks; ++block) {
      const auto w_scales = weight_rows.block_scales(group * kGroupBlocks + block);
      static_for<kMSplits>([&](auto split) {
        start<1>(partial, Descriptor(activations + split * kRows * kSwizzleBytes), weights, block);
        wait_for_mma_groups<0>(), pin(partial);
        const Pair<float> x_scales = split_scales(stage, split, 0, wg_k);
        static_for<kColumns / 4>([&](int j) {
          const float w_scale = w_scales.at(j / 2, j % 2);
          static_for<2>([&](int half) {
            const int i = j / 2 * 4 + 2 * half + j % 2;
            splits[split].values[i] = fmaf(partial.values[i], x_scales[half] * w_scale, splits[split].values[i]);
          });
        });
        pin(splits[split]);
      });
    }
  }

  static Pair<float> split_scales(const Stage& stage, int split, int wg_n, int wg_k) {
    const float block = kIsDequantized ? 1 : stage.scales[Loader::kXScales + wg_k * Loader::kWeightRows + wg_n];
    const float* x_scales = &stage.scales[wg_k * Loader::kBlockM + split * kRows + fragment_row()];
    return {x_scales[0] * block, x_scales[8] * block};
  }

  template <int kSlices = kGroupBlocks>
  __forceinline__ static void start(SplitAcc& partial, Descriptor activations, Descriptor weights,
                                    int first_slice = 0) {
    pin(partial);
    begin_mma_group();
    static_for<kSlices>([&](auto i) {
      const int slice = first_slice + i;
      mma<(i.value > 0)>(partial, activations.swizzled(slice * kSliceBytes),
                         weights.unswizzled(slice % 2, slice / 2 * C.wg_n_tiles * sizeof(Tile)));
    });
    commit_mma_group();
  }

  // In each round every warp hands over one quad of tokens, through a buffer of [32 tokens][128 channels].
  __forceinline__ static void transpose(const SplitAcc (&splits)[kMSplits], Accumulator<C.block_m> (&acc)[C.wg_n_tiles],
                                        float* buffer, int consumer) {
    const auto at = [&](int m, int n) {
      const int skew = (m / 2 * 8 + m % 2 * 16) % 32;  // spares both sides any bank conflict
      return &buffer[m * kColumns + n / 32 * 32 + (n % 32 ^ skew)];
    };
    const int m = warpgroup_thread() / 4, lane = threadIdx.x % 4;
    static_for<2 * kMSplits>([&](int round) {
      const int split = round / 2, half = round % 2;
      sync_warpgroup(consumer);
      // A tile's rows alternate by eights between its even channels and its odd ones.
      static_for<kColumns / 16>([&](int i) {
        const float* values = &splits[split].values[8 * i + 2 * half];
        store_vector(at(m, 16 * i + 4 * lane), Vector<float, 4>{values[0], values[4], values[1], values[5]});
      });
      sync_warpgroup(consumer);
      static_for<16>([&](int i) {
        const int warp = i / 4, tile = i / 2 % 2, second = i % 2, n8 = 8 * split + 2 * warp + half;
        const auto pair = load_vector<Pair<float>>(at(fragment_column() + second, even_n()) +
                                                   warp * kFragmentM * kColumns + tile * kTileN);
        acc[tile].values[4 * n8 + second] = pair[0], acc[tile].values[4 * n8 + 2 + second] = pair[1];
      });
    });
    static_for<C.wg_n_tiles>([&](int tile) { pin(acc[tile]); });
  }

  static void sync_warpgroup(int consumer) { sync_threads(kTransposeBarriers + consumer, kWarpgroupThreads); }
  static_assert(C.consumers() <= 3);
};

}  // namespace jbs::sm90
