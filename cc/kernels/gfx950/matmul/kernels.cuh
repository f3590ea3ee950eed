// The product, and where K is split between blocks, the kernel that adds the parts.
#pragma once

#include "gfx950/matmul/decoding.cuh"
#include "gfx950/matmul/epilogue.cuh"
#include "gfx950/matmul/pipeline.cuh"
#include "gfx950/matmul/scaled.cuh"

namespace jbs::gfx950 {

// The sums pass through LDS, from the MFMA's order to whole runs of a row. The padding spreads a column over the banks.
template <Tiling C, class Mainloop>
union MatmulLds {
  typename Mainloop::Stage ring[C.stages];
  float sums[C.tokens][C.channels + 4];
};

// `ending` is an `Epilogue` or a `Workspace`.
template <Tiling C, class Mainloop>
__forceinline__ void matmul(const auto& scheduler, const Product& p, const Mainloop& mainloop, const auto& ending) {
  using Mma = Mfma<C.mma>;
  __shared__ MatmulLds<C, Mainloop> lds;
  const Work work = work_of_block<C>(scheduler, p);
  if (work.tokens == 0) return;

  WaveTile<C> tile{};
  run_pipeline<Mainloop::kCopies>(
      lds.ring, work.first_step, work.end_step,
      [&](auto& stage, int step) { mainloop.fill(stage, work.x(p, step), work.w(p, step)); },
      [&](const auto& stage) { Mainloop::multiply(stage, tile); });

  tile.for_each([&](int i, int j) {
    float* row = lds.sums[tile.token(j) + Mma::line()] + tile.channel(i);
    static_for<Mma::kSums>([&](int sum) { row[Mma::line_of_sum(sum)] = tile.sums[i][j][sum]; });
  });
  barrier();
  ending.template finish<C>(p, work,
                            [&](int row, Site) { return load_vector<Run>(&lds.sums[row][Runs<C>::column()]); });
}

// It has the blocks of the first split.
template <Tiling C>
__forceinline__ void reduce(const auto& scheduler, const Product& p, Workspace<const float> parts,
                            const auto& epilogue) {
  const Work work = work_of_block<C>(scheduler, p);
  if (work.tokens == 0) return;
  epilogue.template finish<C>(p, work, [&](int, Site site) { return parts.total(p, site); });
}

}  // namespace jbs::gfx950
