// This file shares out the work of the kernels for wide heads, and stores their results.
//
// A query row is one head of one query. The rows of a GQA group are numbered by query, and then by head. A CTA takes
// one block of those rows, and either one split of the batch's keys (split_kv.cuh) or one whole sequence.
#pragma once

#include "common/attention/merge.cuh"

namespace jbs::attention {

inline Span overlap(Span a, Span b) { return {max(a.start, b.start), min(a.end, b.end)}; }

// A `WideWork` is a block of query rows, and a chunk of keys that is cut down to those that the rows may see.
template <Features F, class Bias>
struct WideWork {
  const Problem<F, Bias>& problem;
  KvChunk chunk;
  int split, kv_head;
  int first_row, rows;

  // A row past the block's end stands for its last row, so that it reads only what exists and needs no mask.
  int query_of(int row) const { return u32(first_row + min(row, rows - 1)) / F.gqa_group(); }
  int head_of(int row) const { return kv_head * F.gqa_group() + u32(first_row + min(row, rows - 1)) % F.gqa_group(); }
  u32 query_row_index(int row) const { return problem.query_row_index(chunk.sequence, query_of(row), head_of(row)); }

  auto query_row(int row) const {
    auto own = problem.query_row(chunk.sequence, query_of(row), head_of(row));
    own.span = overlap(own.span, chunk.keys);
    return own;
  }

  // Looks up a key, or the nearest one of the chunk.
  PageSlot locate(int key) const { return problem.locate(chunk.sequence, chunk.keys.nearest(key)); }
  u32 kv_row_index(PageSlot page_slot) const { return problem.kv_row_index(page_slot, kv_head); }
};

// `WideGrid` is a kernel's work and its results. A CTA has `kRows` query rows and takes `kStep` keys at once, and
// starting a sequence costs it `kStartSteps` of those steps. If `Partials` is the type of nullptr, keys are not split.
// Otherwise `merge` must follow.
template <int kRows, int kStep, int kStartSteps, Features F, class Bias, class Out, class Partials>
struct WideGrid {
  static constexpr bool kSplitsKv = !kSame<Partials, decltype(nullptr)>;
  using Work = WideWork<F, Bias>;

  const Problem<F, Bias>& problem;
  int splits;
  Out* out;
  float* log_sum_exp;
  Partials partials;

  // Calls `visit(work)` for each piece of this CTA's work. All the lanes of a warp must call it.
  __forceinline__ void for_each(auto visit) const {
    const u32 row_blocks = ceil_div(problem.sizes.queries * F.gqa_group(), kRows);
    const u32 split = blockIdx.x / (row_blocks * F.kv_heads), kv_head = blockIdx.x / row_blocks % F.kv_heads;
    // The last rows come first, since under a causal mask they take the longest.
    const int first_row = (row_blocks - 1 - blockIdx.x % row_blocks) * kRows;

    const auto visit_chunk = [&](const KvChunk& chunk) __attribute__((always_inline)) {
      const int rows = min(problem.written_queries(chunk.sequence) * F.gqa_group() - first_row, kRows);
      if (rows <= 0) return;
      Work work{problem, chunk, int(split), int(kv_head), first_row, rows};
      const int first = work.query_of(0);
      work.chunk.keys = overlap(chunk.keys, problem.span(chunk.sequence, first, work.query_of(kRows) - first + 1));
      visit(work);
    };
    if constexpr (kSplitsKv || F.is_ragged) pdl_launch_dependents();
    if constexpr (kSplitsKv) {
      const SplitKv<kStep, kStartSteps, F, Bias> all(problem, splits);
      problem.wait_for_keys();
      all.for_each_chunk(split, visit_chunk);
    } else {  // a ragged step may have fewer entries than CTAs, and its long ones are not there until the wait is over
      const bool has_work = split < problem.batch();
      if (has_work || blockIdx.x == 0) problem.wait_for_keys();
      if (has_work) visit_chunk({problem.sequence(split), {0, kMaxLength}, true, true});
    }
  }

  // Stores `kVectors` vectors of one row. `vector(i)` is the number of one in the row, and `channels(i)` its values.
  template <int kVectors>
  __forceinline__ void write(const Work& work, int row, float row_max, float row_sum, auto vector,
                             auto channels) const {
    if (row >= work.rows) return;
    const KvChunk& chunk = work.chunk;
    if (chunk.starts && chunk.ends) {
      const u32 row_index = work.query_row_index(row);
      const auto normalise = problem.normaliser(chunk.sequence, work.head_of(row), row_max, row_sum);
      static_for<kVectors>([&](int i) {
        Vector<float, 4> own = channels(i);
        static_for<4>([&](int n) { own[n] = normalise(own[n]); });
        store_vector(out + u64(row_index) * F.value_size + 4 * vector(i), narrow<Out>(own));
      });
      if (vector(0) == 0) log_sum_exp[row_index] = normalise.log_sum_exp;
    } else if constexpr (kSplitsKv) {
      const u32 token = partial_index(work.split, chunk.starts) * problem.sizes.queries + work.query_of(row);
      auto& stored = partials[token * F.heads + work.head_of(row)];
      static_for<kVectors>([&](int i) { stored.write(vector(i), {row_max, row_sum, channels(i)}); });
    }
  }
};

template <int kRows, int kStep, int kStartSteps, Features F, class Bias, class Out, class Partials>
inline auto wide_grid(const Problem<F, Bias>& problem, int splits, Out* out, float* log_sum_exp, Partials partials) {
  return WideGrid<kRows, kStep, kStartSteps, F, Bias, Out, Partials>{problem, splits, out, log_sum_exp, partials};
}

}  // namespace jbs::attention
