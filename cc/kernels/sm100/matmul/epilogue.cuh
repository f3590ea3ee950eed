// This file has the two epilogues that can take a job's accumulators. The epilogue warps call `open` once for each job,
// and then `finish` for each of its subtiles.
#pragma once

#include "common/epilogue/epilogue.cuh"
#include "common/matmul/split_k_workspace.cuh"
#include "sm100/matmul/scheduler.cuh"

namespace jbs::sm100 {

// A `FusedEpilogue` applies x's tensor scales if it is NVFP4, and writes the results through the common `Epilogue`.
template <Config C, class Epilogue>
struct FusedEpilogue {
  static constexpr int kSharedBytes = Epilogue::kSharedBytes;

  Epilogue epilogue;
  const float* x_tensor_scales;  // NVFP4's tensor scale for each row of x: [batch or 1, M]

  void attach(u8* shared) { epilogue.attach(shared); }
  void open(const Subtile<kEpilogueTile>& subtile) { epilogue.open(subtile); }

  __forceinline__ void finish(const Job&, const Subtile<kEpilogueTile>& subtile, Reduced<kEpilogueTile> reduced) {
    if constexpr (C.formats.kind() == Kind::kNvf4) scale_x_rows(subtile, reduced);
    decltype(nullptr) no_pipeline{};
    epilogue.finish(no_pipeline, subtile, reduced);
  }

 private:
  // Multiplies each row of the results by its tensor scale. Rows past M take the last row's.
  __forceinline__ void scale_x_rows(const Subtile<kEpilogueTile>& subtile, Reduced<kEpilogueTile>& reduced) const {
    const Problem& problem = subtile.problem;
    const float* scales = x_tensor_scales + u64(problem.x_is_batched ? subtile.work.batch : 0) * problem.m;
    static_for<kEpilogueTile.owned_fragments()>([&](int own) {
      const int m = subtile.work.first_m + subtile.fragment(0, own) * kFragmentM + fragment_column(),
                last = problem.m - 1;
      const float first = scales[min(m, last)], second = scales[min(m + 1, last)];
      for (float4& acc : reduced.fragments[own]) acc = {acc.x * first, acc.y * first, acc.z * second, acc.w * second};
    });
  }
};

// A `SplitKEpilogue` writes split-K partials to a workspace, which a second kernel adds up in a fixed order.
template <Config C>
struct SplitKEpilogue {
  static constexpr int kSharedBytes = 0, kSubtiles = C.block_m / kEpilogueTile.block_m;
  using Partial = sm80::Partial<kEpilogueTile>;

  Partial* subtiles;  // the workspace: [subtiles of a job, jobs]
  u32 jobs;

  void attach(u8*) {}
  void open(const Subtile<kEpilogueTile>&) {}

  __forceinline__ void finish(const Job& job, const Subtile<kEpilogueTile>& subtile,
                              const Reduced<kEpilogueTile>& reduced) const {
    partial_of(job, subtile)->write(subtile, reduced);
  }

  // Returns the sum of a subtile's partials over all `splits`. `job` must be the first split.
  __forceinline__ Reduced<kEpilogueTile> add(const Job& job, const Subtile<kEpilogueTile>& subtile, int splits) const {
    return Partial::add(subtile, partial_of(job, subtile), splits);
  }

 private:
  Partial* partial_of(const Job& job, const Subtile<kEpilogueTile>& subtile) const {
    return subtiles + u64(subtile.work.first_m - job.first_m) / kEpilogueTile.block_m * jobs + job.number;
  }
};

}  // namespace jbs::sm100
