// This header holds the bodies of the gfx950 matmul kernels, and is the place to start reading. `matmul` joins a
// scheduler, a mainloop and an output. With split-K, it writes partials to a workspace, and a second kernel, `reduce`,
// adds them up and runs the epilogue.
#pragma once

#include "gfx950/matmul/decoding.cuh"
#include "gfx950/matmul/epilogue.cuh"
#include "gfx950/matmul/pipeline.cuh"
#include "gfx950/matmul/scaled.cuh"

namespace jbs::gfx950 {

// After the mainloop, the accumulators reuse the stages' LDS to change from the MFMA's layout to runs of a row. The
// padding spreads a column over the banks.
template <Tiling C, class Mainloop>
union MatmulLds {
  typename Mainloop::Stage stages[C.stages];
  float acc[C.block_m][C.block_n + 4];
};

// Computes one block's tile. `output` is an `Epilogue`, or a `Workspace` with split-K.
template <Tiling C, class Mainloop>
__forceinline__ void matmul(const auto& scheduler, const ProblemShape& problem, const Mainloop& mainloop,
                            const auto& output) {
  using Mma = Mfma<C.mma>;
  __shared__ MatmulLds<C, Mainloop> lds;
  const Work work = work_of_block<C>(scheduler, problem);
  if (work.m == 0) return;

  // Mainloop: accumulate over the block's K tiles.
  WaveTile<C> tile{};
  run_pipeline<Mainloop::kCopies>(
      lds.stages, work.first_k_tile, work.end_k_tile,
      [&](auto& stage, int k_tile) { mainloop.fill(stage, work.x(problem, k_tile), work.w(problem, k_tile)); },
      [&](const auto& stage) { Mainloop::multiply(stage, tile); });

  // Stage the accumulators in LDS.
  tile.for_each([&](int i, int j) {
    float* row = lds.acc[tile.first_m(j) + Mma::row()] + tile.first_n(i);
    static_for<Mma::kAccumulators>([&](int index) { row[Mma::a_row(index)] = tile.acc[i][j][index]; });
  });
  barrier();

  // Run the epilogue, or store the split-K partials.
  output.template finish<C>(
      problem, work, [&](int row, Site) { return load_vector<OutputVector>(&lds.acc[row][ThreadMap<C>::column()]); });
}

// Adds up one tile's split-K partials, and runs the epilogue. Its grid is the blocks of the first split of `matmul`.
template <Tiling C>
__forceinline__ void reduce(const auto& scheduler, const ProblemShape& problem, Workspace<const float> partials,
                            const auto& epilogue) {
  const Work work = work_of_block<C>(scheduler, problem);
  if (work.m == 0) return;
  epilogue.template finish<C>(problem, work, [&](int, Site site) { return partials.total(problem, site); });
}

}  // namespace jbs::gfx950
