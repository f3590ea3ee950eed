// The *exact loop* is the FP8 mainloops' slow path, for an output tile with a deep row: one whose MX scales lie too far
// apart to fold (common/format/fold_scales.cuh).
//
// It does what block-scaled tensor cores would: it sums each block of 32 from zero, and adds that sum times the two
// blocks' own scales. That takes up to ten times as long. It is a separate loop because branches around rare code would
// slow the usual one.
#pragma once

#include "sm90/matmul/warpgroup_operands.cuh"

namespace jbs::sm90 {

constexpr int kGroupBlocks = 4;  // MX blocks in a scale group of 128

// `ColumnValues` holds a value for each of an MMA's `kColumns` columns, spread over a warp. A thread needs two columns
// of each n8 fragment, and shares the work of fetching them with the seven lanes that need the same.
template <int kColumns>
struct ColumnValues {
  static constexpr int kOwn = ceil_div(kColumns, 32);

  float own[kOwn];

  __forceinline__ explicit ColumnValues(auto value_of) {
    u32 lane;  // read anew, or the compiler would keep each value's address in registers from before the loop
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    static_for<kOwn>([&](int i) { own[i] = value_of(32 * i + lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2); });
  }

  // Returns the value of this thread's first or `second` column in fragment `n8`. The whole warp must call it.
  __forceinline__ float at(int n8, int second) const {
    float value;  // the shuffle's mask keeps the two low bits of the lane
    asm volatile("shfl.sync.idx.b32 %0, %1, %2, 0x031f, -1;"
                 : "=f"(value)
                 : "f"(own[n8 / 4]), "r"(n8 % 4 * 8 + 4 * second));
    return value;
  }
};

// `ExactMainloop` is the exact loop of mainloop_promote.cuh. mainloop_fp8_blockwise.cuh has its own, since its MMAs are
// the other way round.
template <Config C, class Loader>
class ExactMainloop {
  using Operands = WarpgroupOperands<C, Loader>;
  using Decoder = typename Loader::Decoder;
  using Stage = typename Loader::Stage;
  using Pipeline = typename Loader::Pipeline::Consumer;
  using Acc = Accumulator<C.block_m>;

 public:
  explicit ExactMainloop(const Operands& operands) : operands_(operands) {}

  // Returns whether either operand has a deep row. Each warp looks at all of the warpgroup's rows, so that the warps
  // agree. The pipeline is a copy, with which it peeks at the scales of x in the first stage.
  __forceinline__ bool has_deep_rows(Pipeline pipeline) const {
    bool is_found = false;
    static_for<C.wg_n_tiles>([&](int tile) {
      const Pair<float> scales = operands_.row_scales(tile, threadIdx.x % 32 * 2);
      static_for<2>(
          [&](int i) { is_found |= is_deep(scales[i]) || (Loader::kX == Scaling::kGroup && is_tiny(scales[i])); });
    });
    if constexpr (Loader::kIsXFolded) {
      const Stage& first = pipeline.acquire();
      static_for<ceil_div(C.block_m, 32)>([&](int i) {
        is_found |= is_deep(first.scales[min(32 * i + int(threadIdx.x % 32), operands_.valid_m() - 1)]);
      });
    }
    return __any_sync(~0u, is_found);
  }

  // Adds all steps to `acc` if there is a deep row, and returns whether it did. The caller releases the last stage. The
  // scales applied here are whole, so the row scales must not be applied afterwards.
  __forceinline__ bool add_steps_if_deep(Pipeline& pipeline, Acc (&acc)[C.wg_n_tiles]) const {
    if constexpr (C.block_m == Loader::kBlockM && Operands::kMayBeDeep) {
      if (!has_deep_rows(pipeline)) return false;
#pragma unroll 1
      for (int step = operands_.work.first_step; step < operands_.work.end_step; ++step) {
        add_step(pipeline.acquire(), step, acc);
        pipeline.release_current(/*is_done=*/step + 1 < operands_.work.end_step);
      }
      return true;
    }
    return false;
  }

 private:
  // Each MMA takes only `kSplitM` rows of x, to leave registers for the scales.
  static constexpr int kSplitM = C.block_m % 64 == 0 ? 64 : C.block_m / C.m_splits;

  __forceinline__ void add_step(const Stage& stage, int step, Acc (&acc)[C.wg_n_tiles]) const {
    const int tile_m = tile_m_at<C>(tile_m_index_for<C>(operands_.valid_m()));
    const int first_block = (step * C.warpgroups_k + operands_.wg_k) * kGroupBlocks;
    const Descriptor activations(Loader::activations(stage, tile_m, operands_.wg_k));
#pragma unroll 1
    for (int block = 0; block < kGroupBlocks; ++block) {
      const ColumnValues<C.block_m> x_scales(
          [&](int m) { return x_scale(stage, min(m, operands_.valid_m() - 1), first_block + block); });
      static_for<C.wg_n_tiles>([&](auto tile) {
        // Decode.
        const auto [operand, w_scale] = unfolded(stage, tile, block, first_block);

        static_for<C.block_m / kSplitM>([&](auto split) {
          // This branch also keeps ptxas from starting several MMAs at once, for which there are no registers.
          if (split * kSplitM >= operands_.valid_m()) return;

          // Issue one MMA, and wait for it.
          Accumulator<kSplitM> partial{};
          pin(partial);
          begin_mma_group();
          mma<false>(partial, operand, activations.swizzled(split * kSplitM * kSwizzleBytes + block * kSliceBytes));
          commit_mma_group();
          wait_for_mma_groups<0>();
          pin(partial);

          // Promote.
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

  // Returns the scale of one block in row `m` of x.
  __forceinline__ float x_scale(const Stage& stage, int m, int block) const {
    const float scale = stage.scales[(Loader::kX == Scaling::kGroup ? operands_.wg_k * Loader::kBlockM : 0) + m];
    if (!Loader::kIsXFolded || !is_deep(scale)) return scale;
    const Work& work = operands_.work;
    return operands_.loader.x_blocks.at(work.batch * operands_.problem.x_is_batched, work.first_m + m, block);
  }

  // Returns one block of a weight tile as an MMA's operand, with that block's scales in this thread's two rows.
  __forceinline__ auto unfolded(const Stage& stage, int tile, int block, int first_block) const {
    const u32 thread = Operands::thread_anew(), n = thread / 4 * 2;
    struct {
      Conditional<Operands::kIsInPlace, u64, Fragment> operand;
      Pair<float> w_scale;
    } own{{}, operands_.row_scales(tile, n)};
    const auto& half = operands_.weights(stage, tile, block / 2);
    if constexpr (Operands::kIsInPlace) {
      const Loader& loader = operands_.loader;
      const Work& work = operands_.work;
      own.operand = Descriptor(&half).unswizzled(block % 2);
      static_for<2>([&](int i) {
        const int row = loader.weight_row(operands_.problem, work, operands_.first_tile + tile, n + i);
        if (is_deep(own.w_scale[i])) own.w_scale[i] = loader.w_blocks.at(work.matrix, row, first_block + block);
      });
    } else {
      const auto [fragment, bytes] = Decoder(own.w_scale).unfold(half.load_fragment(thread), block % 2);
      own.operand = fragment;
      own.w_scale = {widen(float8_e8m0fnu{u8(bytes[0])}), widen(float8_e8m0fnu{u8(bytes[1])})};
      pin(own.operand);
    }
    return own;
  }

  const Operands& operands_;
};

}  // namespace jbs::sm90
