// This file is the loading warp's part, which fills pipeline stages by TMA. It reads codes from the packed arrays as
// they are, and scales from the tiles that scales.cuh has written.
//
// The warp waits on a stage's `empty`, which the MMA warp's commit completes. The copies then complete its `full`.
#pragma once

#include "common/pipeline/tma_pipeline.cuh"
#include "common/ptx/tma.cuh"
#include "sm100/matmul/scales.cuh"

namespace jbs::sm100 {

using sm90::TensorMaps;

// A `TmaOperand` is one operand in global memory: its codes, and what `ScaleTiler` wrote for it. scales.cuh defines
// spans and row blocks.
template <Config C, Side kSide>
struct TmaOperand {
  using Codes = u8[C.loaded_rows(kSide)][C.row_bytes()];
  using Scales = ScaleTile[C.scale_tiles(kSide)];

  static constexpr int kBits = (kSide == Side::kWeights ? C.formats.weights : C.formats.activations).bits;
  // A barrier counts only the bytes that TMA reads, and not the padding with which it spreads narrow codes.
  static constexpr int kBytes = sizeof(Codes) * kBits / C.formats.container_bits() + sizeof(Scales);

  const sm90::TensorMap* codes;
  const ScaleTile* scales;
  int spans;  // spans in each row block
  // Only NVFP4 has these: the codes with their scales' signs moved in, and whether each span must read them.
  const sm90::TensorMap* signed_codes;
  const u8* has_signs;

  // Starts the copies of one step's codes and scales. A tensor map's first coordinate counts codes if the map spreads
  // them, and otherwise bytes. Either way, a step advances it by the bytes of a stage's row.
  void load(Codes& to, Scales& scales_to, int matrix, int row, u32 row_block, int step, sm90::Barrier& full) const {
    const u64 tile = u64(row_block) * spans * kSpanTiles + step * C.k_scale_tiles();
    const bool is_signed = C.formats.has_signed_scales() && has_signs[tile / kSpanTiles];
    (is_signed ? signed_codes : codes)->load(to, int3{step * C.row_bytes(), row, matrix}, full);
    sm90::load_bytes<1>(scales_to, scales + tile * C.row_tiles(kSide), sizeof(Scales), full,
                        sm90::CachePolicy::choose(false));
  }
};

template <Config C>
struct Loader {
  using Weights = TmaOperand<C, Side::kWeights>;
  using Activations = TmaOperand<C, Side::kActivations>;

  struct alignas(1024) Stage {
    typename Weights::Codes weights;
    typename Activations::Codes activations;
    typename Weights::Scales weight_scales;
    typename Activations::Scales x_scales;

    static_assert(sizeof(weights) % 1024 == 0, "a swizzle starts at a multiple of its eight rows");
  };
  using Pipeline = sm90::TmaPipeline<Stage, C.stages, 1>;

  Weights weights;
  Activations activations;
  u32 m_blocks;  // the M blocks that have scale tiles; a batch that shares its x shares these too

  void prefetch() const {
    weights.codes->prefetch();
    activations.codes->prefetch();
  }

  // Loads every step of a job.
  __forceinline__ void load(typename Pipeline::Producer& pipeline, const Problem& problem, const Job& job) const {
    const int n = job.n_tile * kTileN, per_matrix = ceil_div(problem.n, kLanes);
    // The second CTA of a pair may lie past the end of N, where any scales will do.
    const u32 n_block = job.matrix * per_matrix + min(n / kLanes, per_matrix - 1);
    const int m = job.first_m + Cluster<C.blocks()>::rank() * C.loaded_rows(Side::kActivations);
    const int batch = problem.x_is_batched ? job.batch : 0;
    const u32 m_block = job.batch_m_block % m_blocks;
#pragma unroll 1
    for (int step = job.first_step; step < job.end_step; ++step) {
      pipeline.produce(Weights::kBytes + Activations::kBytes, [&](Stage& stage, sm90::Barrier& full) {
        weights.load(stage.weights, stage.weight_scales, job.matrix, n, n_block, step, full);
        activations.load(stage.activations, stage.x_scales, batch, m, m_block, step, full);
      });
    }
  }
};

}  // namespace jbs::sm100
