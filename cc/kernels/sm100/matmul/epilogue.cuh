// What becomes of a job's sums. The epilogue warps `open` an ending for each job, and `finish` each slice.
#pragma once

#include "common/epilogue/epilogue.cuh"
#include "common/matmul/split_k_workspace.cuh"
#include "sm100/matmul/scheduler.cuh"

namespace jbs::sm100 {

template <Config C, class Epilogue>
struct Results {
  static constexpr int kSharedBytes = Epilogue::kSharedBytes;

  Epilogue epilogue;
  const float* token_scales;  // NVFP4's tensor scale, [batch or 1, tokens]

  void attach(u8* shared) { epilogue.attach(shared); }
  void open(const Patch<kSlice>& patch) { epilogue.open(patch); }

  __forceinline__ void finish(const Job&, const Patch<kSlice>& patch, Totals<kSlice> totals) {
    if constexpr (C.formats.kind() == Kind::kNvf4) scale_tokens(patch, totals);
    decltype(nullptr) no_ring{};
    epilogue.finish(no_ring, patch, totals);
  }

 private:
  __forceinline__ void scale_tokens(const Patch<kSlice>& patch, Totals<kSlice>& totals) const {
    const Problem& problem = patch.problem;
    const float* scales = token_scales + u64(problem.x_is_batched ? patch.work.batch : 0) * problem.tokens;
    static_for<kSlice.owned_quads()>([&](int own) {
      const int token = patch.work.token + patch.quad(0, own) * kQuadTokens + first_token(), last = problem.tokens - 1;
      const float first = scales[min(token, last)], second = scales[min(token + 1, last)];
      for (float4& sums : totals.quads[own]) sums = {sums.x * first, sums.y * first, sums.z * second, sums.w * second};
    });
  }
};

// Where K is split: a workspace, which a second kernel adds up in a fixed order.
template <Config C>
struct Partials {
  static constexpr int kSharedBytes = 0, kSlices = C.tokens / kSlice.tokens;
  using Partial = sm80::Partial<kSlice>;

  Partial* slices;  // [slices, jobs]
  u32 jobs;

  void attach(u8*) {}
  void open(const Patch<kSlice>&) {}

  __forceinline__ void finish(const Job& job, const Patch<kSlice>& patch, const Totals<kSlice>& totals) const {
    of(job, patch)->write(patch, totals);
  }

  // `job` is the first split.
  __forceinline__ Totals<kSlice> add(const Job& job, const Patch<kSlice>& patch, int splits) const {
    return Partial::add(patch, of(job, patch), splits);
  }

 private:
  Partial* of(const Job& job, const Patch<kSlice>& patch) const {
    return slices + u64(patch.work.token - job.token) / kSlice.tokens * jobs + job.number;
  }
};

}  // namespace jbs::sm100
