// `Fp8BlockwiseMainloop` multiplies FP8 operands with 1 by 128 scales on x and one scale for each 128 rows of the
// weight, for a large M. Like mainloop_promote.cuh, it sums each scale group from zero and then *promotes* it: it
// scales that partial sum and adds it to the accumulators. It also serves a weight that
// common/quantize/dequant_to_fp8.cuh has decoded, whose row scales are left to the epilogue.
//
// This is the one mainloop without `swap_ab`. Shared memory's bandwidth limits these kernels, and with M along the
// MMA's columns, loading each thread's 32 scales of x adds a quarter to the traffic. With M along its rows, a thread
// needs only two. An *M-split* is the 64 rows of x that one MMA takes. The accumulators are transposed once, at the
// end, unless epilogue_direct.cuh takes them as they are.
//
// A consumer waits for the producer to fill each stage, and for its own MMAs before each promotion. It acquires the
// next stage while the current stage's last MMAs run.
#pragma once

#include "common/format/decode_fp8.cuh"
#include "sm90/matmul/loader.cuh"
#include "sm90/matmul/mainloop_exact.cuh"

namespace jbs::sm90 {

template <Config C, class Loader>
class Fp8BlockwiseMainloop {
  static constexpr int kRows = 64, kColumns = 128;  // the shape of one MMA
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
    // Prologue.
    static_for<C.wg_n_tiles>([&](int tile) { acc[tile] = {}; });
    if (work.first_step >= work.end_step) return;

    const int first_tile = Loader::weight_index(wg_n * C.wg_n_tiles, wg_k * C.wg_k_tiles);
    SplitAcc splits[kMSplits] = {}, partial;
    if constexpr (C.is_ragged()) partial = {};  // `decodes_in` says why
    const Stage* stage = &pipeline.acquire();
    int step = work.first_step;

    // With a deep row, the exact loop takes every step, and leaves none for the loop below.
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
        // Issue the MMAs.
        start(partial, Descriptor(Loader::activations(*stage, C.block_m, wg_k) + split * kRows * kSwizzleBytes),
              Descriptor(&stage->weights[first_tile]));

        // While they run, wait for the next stage if it is due, and load the next scales.
        if (split + 1 == kMSplits) stage = &pipeline.acquire(has_next);
        const Pair<float> next_scales = split_scales(*stage, (split + 1) % kMSplits, wg_n, wg_k);

        // Wait for the MMAs, and release the stage if they were its last.
        wait_for_mma_groups<0>();
        pin(partial);
        if (split + 1 == kMSplits) pipeline.release_previous(has_next);

        // Promote.
        float* values = splits[split].values;
        static_for<kColumns / 2>([&](int i) { values[i] = fmaf(partial.values[i], scales[i / 2 % 2], values[i]); });
        pin(splits[split]);
        scales = next_scales;
      });
    }

    // Hand the accumulators to the epilogue, and release the last stage.
    if constexpr (C.direct_epilogue) {
      static_for<kMSplits * kColumns / 2>(
          [&](int i) { acc[i / 32 % 2].values[i / 64 * 32 + i % 32] = splits[i / 64].values[i % 64]; });
    } else {  // no other warpgroup reads these weights, so their place can be the buffer
      transpose(splits, acc, (float*)&stage->weights[first_tile], wg_n * C.warpgroups_k + wg_k);
      fence_async_proxy();
    }
    pipeline.release_current();
  }

 private:
  // `WeightRows` is a warpgroup's 128 rows of a dequantized weight.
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

    // Returns each column's scale for one block, relative to the row scale that the epilogue applies. That row scale is
    // -1 for a deep row, hence the negation.
    ColumnValues<kColumns> block_scales(int block) const {
      return ColumnValues<kColumns>([&](u32 column) {
        const u32 n = column / 16 * 16 + column % 8 * 2 + column / 8 % 2;  // the order that `transpose` undoes
        const int row = loader.weight_row(problem, work, first_tile + n / kTileN, n % kTileN);
        return is_deep(row_scale(n)) ? -loader.w_blocks.at(work.matrix, row, block) : 1;
      });
    }
  };

  // Adds one step by the exact loop (mainloop_exact.cuh), which promotes after each block of 32.
  __forceinline__ static void add_exactly(const Stage& stage, const WeightRows& weight_rows, int group, int first_tile,
                                          int wg_k, SplitAcc (&splits)[kMSplits], SplitAcc& partial) {
    const u8* activations = Loader::activations(stage, C.block_m, wg_k);
    const Descriptor weights(&stage.weights[first_tile]);
#pragma unroll 1
    for (int block = 0; block < kGroupBlocks; ++block) {
      const auto w_scales = weight_rows.block_scales(group * kGroupBlocks + block);
      static_for<kMSplits>([&](auto split) {
        start<1>(partial, Descriptor(activations + split * kRows * kSwizzleBytes), weights, block);
        wait_for_mma_groups<0>();
        pin(partial);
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

  // Returns the scales of this thread's two rows of an M-split, times the weight's scale.
  static Pair<float> split_scales(const Stage& stage, int split, int wg_n, int wg_k) {
    const float block = kIsDequantized ? 1 : stage.scales[Loader::kXScales + wg_k * Loader::kWeightRows + wg_n];
    const float* x_scales = &stage.scales[wg_k * Loader::kBlockM + split * kRows + fragment_row()];
    return {x_scales[0] * block, x_scales[8] * block};
  }

  // Issues the MMAs that set `partial` to the sum over `kSlices` slices of K.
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

  // Transposes the accumulators into the layout that `swap_ab` gives. In each round, every warp passes eight rows
  // through a buffer of [32 rows][128 columns].
  __forceinline__ static void transpose(const SplitAcc (&splits)[kMSplits], Accumulator<C.block_m> (&acc)[C.wg_n_tiles],
                                        float* buffer, int consumer) {
    const auto at = [&](int m, int n) {
      const int skew = (m / 2 * 8 + m % 2 * 16) % 32;  // spares both the stores and the loads any bank conflict
      return &buffer[m * kColumns + n / 32 * 32 + (n % 32 ^ skew)];
    };
    const int m = warpgroup_thread() / 4, lane = threadIdx.x % 4;
    static_for<2 * kMSplits>([&](int round) {
      const int split = round / 2, half = round % 2;
      sync_warpgroup(consumer);
      // A weight tile's rows alternate by eights between its even n and its odd n.
      static_for<kColumns / 16>([&](int i) {
        const float* values = &splits[split].values[8 * i + 2 * half];
        store_vector(at(m, 16 * i + 4 * lane), Vector<float, 4>{values[0], values[4], values[1], values[5]});
      });
      sync_warpgroup(consumer);
      static_for<16>([&](int i) {
        const int warp = i / 4, tile = i / 2 % 2, second = i % 2, n8 = 8 * split + 2 * warp + half;
        const auto pair = load_vector<Pair<float>>(at(fragment_column() + second, even_n()) +
                                                   warp * kFragmentM * kColumns + tile * kTileN);
        acc[tile].values[4 * n8 + second] = pair[0];
        acc[tile].values[4 * n8 + 2 + second] = pair[1];
      });
    });
    static_for<C.wg_n_tiles>([&](int tile) { pin(acc[tile]); });
  }

  static void sync_warpgroup(int consumer) { sync_threads(kTransposeBarriers + consumer, kWarpgroupThreads); }
  static_assert(C.consumers() <= 3);
};

}  // namespace jbs::sm90
