// Fills a ring of stages by TMA: codes from the packed arrays as they are, and scales from their tiles.
#pragma once

#include "common/pipeline/tma_pipeline.cuh"
#include "common/ptx/tma.cuh"
#include "sm100/matmul/scales.cuh"

namespace jbs::sm100 {

using sm90::TensorMaps;

// What `ScaleTiler` left of one operand.
template <Config C, Side kSide>
struct TmaOperand {
  using Codes = u8[C.loaded_rows(kSide)][C.row_bytes()];
  using Scales = ScaleTile[C.scale_tiles(kSide)];

  static constexpr int kBits = (kSide == Side::kWeights ? C.formats.weights : C.formats.activations).bits;
  // A barrier counts the bytes that were read, and not the gaps that spread them out.
  static constexpr int kBytes = sizeof(Codes) * kBits / C.formats.container_bits() + sizeof(Scales);

  const sm90::TensorMap* codes;
  const ScaleTile* scales;
  int spans;
  const sm90::TensorMap* signed_codes;
  const u8* has_signs;

  // A map's first coordinate counts codes if it spreads them, and else bytes. Both come to the bytes of a stage's row.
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
  u32 m_blocks;  // with scales of their own: a batch that shares its x shares these too

  void prefetch() const { weights.codes->prefetch(), activations.codes->prefetch(); }

  __forceinline__ void load(typename Pipeline::Producer& pipeline, const Problem& problem, const Job& job) const {
    const int n = job.n_tile * kTileN, per_matrix = ceil_div(problem.n, kLanes);
    // The second block of a pair may lie past the last channel, where any scales will do.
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
