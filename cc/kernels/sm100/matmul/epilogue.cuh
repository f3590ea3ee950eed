// What becomes of a job's sums. The epilogue warps `open` an ending for each job, and `finish` each slice.
#pragma once

#include "common/epilogue/epilogue.cuh"
#include "common/matmul/split_k_workspace.cuh"
#include "sm100/matmul/scheduler.cuh"

namespace jbs::sm100 {

template <Config C, class Epilogue>
struct FusedEpilogue {
  static constexpr int kSharedBytes = Epilogue::kSharedBytes;

  Epilogue epilogue;
  const float* x_tensor_scales;  // NVFP4's tensor scale, [batch or 1, tokens]

  void attach(u8* shared) { epilogue.attach(shared); }
  void open(const Subtile<kEpilogueTile>& subtile) { epilogue.open(subtile); }

  __forceinline__ void finish(const Job&, const Subtile<kEpilogueTile>& subtile, Reduced<kEpilogueTile> reduced) {
    if constexpr (C.formats.kind() == Kind::kNvf4) scale_x_rows(subtile, reduced);
    decltype(nullptr) no_pipeline{};
    epilogue.finish(no_pipeline, subtile, reduced);
  }

 private:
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

// Where K is split: a workspace, which a second kernel adds up in a fixed order.
template <Config C>
struct SplitKEpilogue {
  static constexpr int kSharedBytes = 0, kSubtiles = C.block_m / kEpilogueTile.block_m;
  using Partial = sm80::Partial<kEpilogueTile>;

  Partial* subtiles;  // [slices, jobs]
  u32 jobs;

  void attach(u8*) {}
  void open(const Subtile<kEpilogueTile>&) {}

  __forceinline__ void finish(const Job& job, const Subtile<kEpilogueTile>& subtile,
                              const Reduced<kEpilogueTile>& reduced) const {
    partial_of(job, subtile)->write(subtile, reduced);
  }

  // `job` is the first split.
  __forceinline__ Reduced<kEpilogueTile> add(const Job& job, const Subtile<kEpilogueTile>& subtile, int splits) const {
    return Partial::add(subtile, partial_of(job, subtile), splits);
  }

 private:
  Partial* partial_of(const Job& job, const Subtile<kEpilogueTile>& subtile) const {
    return subtiles + u64(subtile.work.first_m - job.first_m) / kEpilogueTile.block_m * jobs + job.number;
  }
};

}  // namespace jbs::sm100
