// The multiplying warp's part. For each stage it copies the scales to tensor memory and starts the MMAs, whose commit
// hands the stage back to the loaders.
#pragma once

#include "sm100/matmul/loader.cuh"
#include "sm100/tensor_memory.cuh"

namespace jbs::sm100 {

template <Config C>
struct Mainloop {
  using Core = TensorCore<C.blocks()>;
  using Ring = typename Loader<C>::Ring::Consumer;

  // For the epilogue: NVFP4's tensor scales are left to it.
  static constexpr bool kScalesRows = C.formats.kind() != Kind::kNvf4;
  static constexpr float kSumScale = 1;

  __forceinline__ static void multiply(Ring& ring, TensorMemory<C> memory, SumTile sums, const Job& job) {
    // A pair's blocks each bring half of the MMA's tokens, so only a lone block can stop at the last that exists.
    const int width = C.blocks() == 1 ? round_up(job.tokens(), 16) : C.tokens;
#pragma unroll 1
    for (int step = job.first_step; step < job.end_step; ++step) {
      const auto& stage = ring.acquire();
      fence_after_sync();
      const auto weight_scales = memory.weight_scales(ring.cursor.stage);
      const auto token_scales = memory.token_scales(ring.cursor.stage);
      weight_scales.fill(stage.weight_scales);
      token_scales.fill(stage.token_scales);
      static_for<C.mmas()>([&](int mma) {
        const int block = mma * C.formats.mma_depth() / C.formats.block;
        const u32 instruction =
            instruction_descriptor(C.formats, C.blocks() * kLanes, width, block % ScaleTile::kBlocks);
        Core::template multiply<C.formats.kind()>(
            sums.address, slice_of(stage.weights, mma), slice_of(stage.tokens, mma), instruction,
            weight_scales.of_block(block), token_scales.of_block(block), step > job.first_step || mma > 0);
      });
      Core::commit(ring.barriers.empty[ring.cursor.stage]);
    }
  }

  // In a pair's second block, this warp only tells the leader when each stage has come.
  __forceinline__ static void relay(Ring& ring, const Job& job) {
#pragma unroll 1
    for (int step = job.first_step; step < job.end_step; ++step) {
      ring.acquire();
      Cluster<C.blocks()>::arrive_at_leader(ring.barriers.full[ring.cursor.stage]);
    }
  }

 private:
  static u64 slice_of(const void* codes, int mma) {
    return matrix_descriptor<C.row_bytes()>(shared_address(codes), mma * kSliceBytes);
  }
};

}  // namespace jbs::sm100
