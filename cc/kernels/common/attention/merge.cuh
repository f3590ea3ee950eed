// The merge kernel joins the split-KV partials of the decode kernel. A partial is a softmax over only some of a
// sequence's keys. Partials are added in a fixed order, so that the same inputs give the same bits.
//
// The kernel is launched with PDL: it works out the splits while the decode kernel runs, and then waits for that
// kernel.
#pragma once

#include "common/attention/split_kv.cuh"

namespace jbs::attention {

// A `Partial` has one vector, of four channels, of one query row. `row_sum` and `out` are relative to `row_max`, and
// are not normalised.
struct Partial {
  float row_max = kLowest, row_sum = 0;
  Vector<float, 4> out{};

  template <int kCount>
  __forceinline__ void add(const Partial (&others)[kCount]) {
    float largest = row_max;
    static_for<kCount>([&](int n) { largest = fmaxf(largest, others[n].row_max); });
    const float rescale = fast_exp2(row_max - largest);
    row_max = largest;
    row_sum *= rescale;
    static_for<4>([&](int i) { out[i] *= rescale; });
    static_for<kCount>([&](int n) {
      const float weight = fast_exp2(others[n].row_max - largest);
      row_sum = fmaf(others[n].row_sum, weight, row_sum);
      static_for<4>([&](int i) { out[i] = fmaf(others[n].out[i], weight, out[i]); });
    });
  }
};

// A `StoredPartial` has a whole query row's partial, as it lies in global or shared memory.
template <int kChannels>
struct StoredPartial {
  Vector<float, 4> out[kChannels / 4];
  Pair<float> max_and_sum;

  Partial read(int vector) const {
    const auto both = load_vector<Pair<float>>(&max_and_sum);
    return {both[0], both[1], load_vector<Vector<float, 4>>(&out[vector])};
  }

  void write(int vector, const Partial& partial) {
    store_vector(&out[vector], partial.out);
    if (vector == 0) max_and_sum = {partial.row_max, partial.row_sum};
  }
};

// Normalises one vector of a query row and stores it. `row` counts the heads of the sequence's queries.
template <Features F, class Bias, class Out>
inline void write_output(const Problem<F, Bias>& problem, const Sequence& sequence, u32 row, int vector, Partial merged,
                         Out* out, float* log_sum_exp) {
  const u32 row_index = problem.query_row_index(sequence, 0, 0) + row;
  const auto normalise = problem.normaliser(sequence, row % F.heads, merged.row_max, merged.row_sum);
  static_for<4>([&](int i) { merged.out[i] = normalise(merged.out[i]); });
  store_vector(out + u64(row_index) * F.value_size + 4 * vector, narrow<Out>(merged.out));
  if (vector == 0) log_sum_exp[row_index] = normalise.log_sum_exp;
}

// Returns, in the first group of threads, the sum of one query row's partials. A group has a thread for each vector of
// the row. `partial_of` returns the row's partial of a split.
template <int kRows, int kRowThreads, int kChannels>
__forceinline__ Partial sum_of_splits(int splits, auto partial_of) {
  constexpr int kVectors = kChannels / 4, kGroups = kRowThreads / kVectors, kInFlight = 5;
  const int vector = threadIdx.x % kRowThreads % kVectors, group = threadIdx.x % kRowThreads / kVectors;

  // Each group adds up its share of the splits, with `kInFlight` loads at a time.
  Partial merged;
  for (int first = group; first < splits; first += kInFlight * kGroups) {
    Partial loaded[kInFlight];
    static_for<kInFlight>([&](int n) {
      if (const int split = first + n * kGroups; split < splits) loaded[n] = partial_of(split)->read(vector);
    });
    merged.add(loaded);
  }

  // The first group adds the other groups' sums to its own.
  if constexpr (kGroups > 1) {
    __shared__ StoredPartial<kChannels> by_row[kRows][kGroups];
    auto& by_group = by_row[threadIdx.x / kRowThreads];
    by_group[group].write(vector, merged);
    __syncthreads();
    if (group == 0) {
      Partial others[kGroups - 1];
      static_for<kGroups - 1>([&](int i) { others[i] = by_group[i + 1].read(vector); });
      merged.add(others);
    }
  }
  return merged;
}

// Merges `kRows` query rows of one sequence in each CTA. Most entries of a ragged step have only one query, so there a
// CTA takes so many heads of all the entry's queries.
template <int kRows, int kRowThreads, int kStep, int kWarps, Features F, class Bias>
__forceinline__ void merge(const Problem<F, Bias>& problem, int splits, auto* out, float* log_sum_exp,
                           const StoredPartial<F.value_size>* partials) {
  const u32 rows = problem.sizes.queries * F.heads, stride = F.is_ragged ? F.heads : rows, blocks = stride / kRows;
  static_assert(F.heads % kRows == 0);
  pdl_launch_dependents();

  // The decode kernel may leave this one no room to start early. If every warp worked out the splits, that would then
  // take longer than the merging does.
  __shared__ SplitRange range;
  if (threadIdx.x < 32) {
    const SplitRange found = SplitKv<kStep, kWarps, F, Bias>(problem, splits).split_range(blockIdx.x / blocks);
    if (threadIdx.x == 0) range = found;
  }
  __syncthreads();
  const Sequence sequence = problem.sequence(range.sequence);
  // Some CTA must wait in any case, since whatever follows waits only for this kernel.
  if (range.splits > 1 || blockIdx.x == 0) pdl_wait();
  if (range.splits <= 1) return;

  for (u32 row = blockIdx.x % blocks * kRows + threadIdx.x / kRowThreads;; __syncthreads()) {
    const Partial merged = sum_of_splits<kRows, kRowThreads, F.value_size>(
        range.splits, [&](int i) { return &partials[partial_index(range.first_split + i, i == 0) * rows + row]; });
    const u32 vector = threadIdx.x % kRowThreads;
    if (vector < F.value_size / 4) write_output(problem, sequence, row, vector, merged, out, log_sum_exp);
    if (row += stride; !F.is_ragged || row >= sequence.queries * F.heads) return;
  }
}

}  // namespace jbs::attention
