// This file is the MMA warp's part. For each stage, the warp waits on `full`, copies the scales to tensor memory, and
// issues the MMAs. It does not wait for them: its commit completes the stage's `empty` in each CTA when they are done.
#pragma once

#include "sm100/matmul/loader.cuh"
#include "sm100/tensor_memory.cuh"

namespace jbs::sm100 {

template <Config C>
struct Mainloop {
  using Core = TensorCore<C.blocks()>;
  using Pipeline = typename Loader<C>::Pipeline::Consumer;

  // These tell the epilogue which scales are left to it. Only NVFP4 leaves any: the weight's tensor scales.
  static constexpr bool kScalesRows = C.formats.kind() != Kind::kNvf4;
  static constexpr float kAccScale = 1;

  // Issues all of a job's MMAs, which accumulate in `acc`.
  __forceinline__ static void multiply(Pipeline& pipeline, TensorMemory<C> memory, AccumulatorTile acc,
                                       const Job& job) {
    // Each CTA of a pair supplies half of the rows of x, so only a single CTA can shrink the MMA to the job's rows.
    const int tile_m = C.blocks() == 1 ? round_up(job.rows(), 16) : C.block_m;
#pragma unroll 1
    for (int step = job.first_step; step < job.end_step; ++step) {
      // Wait for the stage.
      const auto& stage = pipeline.acquire();
      fence_after_sync();

      // Copy its scales to tensor memory.
      const auto weight_scales = memory.weight_scales(pipeline.cursor.stage);
      const auto x_scales = memory.x_scales(pipeline.cursor.stage);
      weight_scales.fill(stage.weight_scales);
      x_scales.fill(stage.x_scales);

      // Issue the MMAs. The job's first one overwrites the accumulators.
      static_for<C.mmas()>([&](int mma) {
        const int block = mma * C.formats.mma_k() / C.formats.block;
        const u32 instruction =
            instruction_descriptor(C.formats, C.blocks() * kLanes, tile_m, block % ScaleTile::kBlocks);
        Core::template multiply<C.formats.kind()>(
            acc.address, slice_descriptor(stage.weights, mma), slice_descriptor(stage.activations, mma), instruction,
            weight_scales.of_block(block), x_scales.of_block(block), step > job.first_step || mma > 0);
      });

      // Release the stage when they are done.
      Core::commit(pipeline.barriers.empty[pipeline.cursor.stage]);
    }
  }

  // Tells the leader when each of a job's stages is full. That is all that this warp does in the second CTA of a pair.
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
