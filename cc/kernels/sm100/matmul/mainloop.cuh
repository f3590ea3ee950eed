// The multiplying warp's part. For each stage it copies the scales to tensor memory and starts the MMAs, whose commit
// hands the stage back to the loaders.
#pragma once

#include "sm100/matmul/loader.cuh"
#include "sm100/tensor_memory.cuh"

namespace jbs::sm100 {

template <Config C>
struct Mainloop {
  using Core = TensorCore<C.blocks()>;
  using Pipeline = typename Loader<C>::Pipeline::Consumer;

  // For the epilogue: NVFP4's tensor scales are left to it.
  static constexpr bool kScalesRows = C.formats.kind() != Kind::kNvf4;
  static constexpr float kAccScale = 1;

  __forceinline__ static void multiply(Pipeline& pipeline, TensorMemory<C> memory, AccumulatorTile acc,
                                       const Job& job) {
    // A pair's blocks each bring half of the MMA's tokens, so only a lone block can stop at the last that exists.
    const int tile_m = C.blocks() == 1 ? round_up(job.rows(), 16) : C.block_m;
#pragma unroll 1
    for (int step = job.first_step; step < job.end_step; ++step) {
      const auto& stage = pipeline.acquire();
      fence_after_sync();
      const auto weight_scales = memory.weight_scales(pipeline.cursor.stage);
      const auto x_scales = memory.x_scales(pipeline.cursor.stage);
      weight_scales.fill(stage.weight_scales);
      x_scales.fill(stage.x_scales);
      static_for<C.mmas()>([&](int mma) {
        const int block = mma * C.formats.mma_k() / C.formats.block;
        const u32 instruction =
            instruction_descriptor(C.formats, C.blocks() * kLanes, tile_m, block % ScaleTile::kBlocks);
        Core::template multiply<C.formats.kind()>(
            acc.address, slice_descriptor(stage.weights, mma), slice_descriptor(stage.activations, mma), instruction,
            weight_scales.of_block(block), x_scales.of_block(block), step > job.first_step || mma > 0);
      });
      Core::commit(pipeline.barriers.empty[pipeline.cursor.stage]);
    }
  }

  // In a pair's second block, this warp only tells the leader when each stage has come.
  __forceinline__ static void relay(Pipeline& pipeline, const Job& job) {
#pragma unroll 1
    for (int step = job.first_step; step < job.end_step; ++step) {
      pipeline.acquire();
      Cluster<C.blocks()>::arrive_at_leader(pipeline.barriers.full[pipeline.cursor.stage]);
    }
  }

 private:
  static u64 slice_descriptor(const void* codes, int mma) {
    return matrix_descriptor<C.row_bytes()>(shared_address(codes), mma * kSliceBytes);
  }
};

}  // namespace jbs::sm100
