// `SoftmaxGradient` turns a step's S and dP into P and dS, in the accumulators of the matmuls that gave them.
//
// All four are transposed, so a thread has parts of two keys' rows, eight apart. `half` is 0 or 1, and picks one.
#pragma once

#include "common/attention/backward/non_finite.cuh"
#include "common/attention/probabilities.cuh"

namespace jbs::attention {

template <Features F, int kQueries, class T>
struct SoftmaxGradient {
  static constexpr int kLaneQueries = ceil_div(kQueries, 32);
  static constexpr float kHidden = -0.f;  // its sign tells it from a probability that has underflowed

  Accumulator<kQueries> scores, gradients;       // S and then P; dP
  Fragment p[kQueries / 16], ds[kQueries / 16];  // the operands of the later matmuls
  int segments[kLaneQueries];                    // the queries' segment ids, spread over the lanes
  bool is_masked;                                // true for the whole warp if `mask` may have hidden anything

  __forceinline__ void load_segments(const auto& problem, int sequence, int first_query) {
    if constexpr (F.has_segments) {
      const int queries = problem.sizes.queries, *ids = problem.query_segments + u64(sequence) * queries;
      static_for<kLaneQueries>(
          [&](int i) { segments[i] = __ldg(&ids[min(first_query + 32 * i + int(threadIdx.x % 32), queries - 1)]); });
    }
  }

  // Computes P. With a soft cap this needs dP too, which it multiplies by the slope of the tanh while it has that.
  __forceinline__ void exponentiate(const Sizes& sizes, const QueryStatistics<kQueries>& statistics) {
    static_for<kQueries / 2>([&](int i) {
      float &score = scores.values[i], &gradient = gradients.values[i];
      if constexpr (F.has_soft_cap) {
        score = precise_tanh<F>(score * sizes.scale * sizes.inverse_cap);
        gradient = (gradient - of_query(statistics.delta, i)) * fmaf(-score, score, 1);
      }
      score = fast_exp2(fmaf(score, F.has_soft_cap ? sizes.cap : sizes.scale, -of_query(statistics.log_sum_exp, i)));
    });
  }

  // Sets P to `kHidden`, whatever it holds, where the query does not see the key. Without a dense mask, only the tiles
  // at the edge of a window, a length or a segment pay for this.
  __forceinline__ void mask(const auto& problem, const KeyRow (&rows)[2], int sequence, int head, int first_query) {
    bool sees_all =
        !F.has_mask && rows[0].queries.covers(first_query, kQueries) && rows[1].queries.covers(first_query, kQueries);
    if constexpr (F.has_segments) {
      const int common = __shfl_sync(~0u, rows[0].segment, 0);
      sees_all &= rows[0].segment == common && rows[1].segment == common;
      static_for<kLaneQueries>([&](int i) { sees_all &= segments[i] == common; });
    }
    is_masked = !__all_sync(~0u, sees_all);
    if (!is_masked) return;

    const DenseShape& shape = problem.sizes.mask;
    u32 seen[] = {columns_in(rows[0].queries, first_query), columns_in(rows[1].queries, first_query)};
    static_for<kQueries / 4>([&](int n) {
      const int column = n / 2 * 8 + n % 2 + fragment_column(), query = first_query + column;
      const int segment = F.has_segments ? __shfl_sync(~0u, segments[n / 8], column) : 0;
      static_for<2>([&](int half) {
        const KeyRow& row = rows[half];
        bool sees = row.segment == segment;
        if constexpr (F.has_mask) sees &= problem.mask[shape.row_offset(sequence, head, query) + shape.column(row.key)];
        if (!sees) seen[half] &= ~(1u << n);
      });
    });
    static_for<kQueries / 2>([&](int i) {
      const int half = i / (kQueries / 4), n = i % (kQueries / 4);
      float& score = scores.values[n / 2 * 4 + 2 * half + n % 2];
      score = seen[half] & 1u << n ? score : kHidden;
    });
  }

  __forceinline__ void cast_p() {
    cast(p, [&](int i) { return scores.values[i]; });
  }

  // Computes `ds`, but for the factor of the scale.
  __forceinline__ void differentiate(const QueryStatistics<kQueries>& statistics) {
    cast(ds, [&](int i) {
      return (gradients.values[i] - (F.has_soft_cap ? 0 : of_query(statistics.delta, i))) * scores.values[i];
    });
  }

  // Returns whether `mask_ds` may have anything to do. A hidden dS is zero or NaN, and a NaN's bits are the same in
  // both types.
  __forceinline__ bool needs_mask_ds() const {
    if (!is_masked) return false;
    Fragment sums{};
    static_for<kQueries / 8>(
        [&](int i) { sums[i % 4] = multiply_add_bf16x2(ds[i / 4 * 2][i % 4], ds[i / 4 * 2 + 1][i % 4], sums[i % 4]); });
    return !__all_sync(~0u, are_finite<bfloat16>(sums));
  }

  // Sets `ds` to zero where P is `kHidden`, since dP or delta may not be finite there.
  __forceinline__ void mask_ds() {
    constexpr u32 kSignsAsHalves = 0xbb99;
    static_for<kQueries / 4>([&](int i) { ds[i / 4][i % 4] &= ~permute_bytes(p[i / 4][i % 4], 0, kSignsAsHalves); });
  }

 private:
  __forceinline__ static void cast(Fragment (&operand)[kQueries / 16], auto element) {
    static_for<kQueries / 4>(
        [&](int i) { operand[i / 4][i % 4] = probability_terms<T, 1>({element(2 * i), element(2 * i + 1)})[0]; });
  }

  // Returns a bit for each of this thread's columns, which is set if its query is in `span`. One instruction turns
  // several such bits into predicates, where comparing would take two for each.
  static u32 columns_in(Span span, int first_query) {
    const auto columns_before = [&](int query) {
      const u32 distance = max(query - first_query - fragment_column(), 0);
      return __funnelshift_lc(~0u, 0, distance / 8 * 2 + min(distance % 8, 2));
    };
    return columns_before(span.end) & ~columns_before(span.start);
  }

  // Returns the statistic of the query that an accumulator's element `index` belongs to.
  static float of_query(const float* statistic, int index) {
    return load_vector<Pair<float>>(statistic + index / 4 * 8 + fragment_column())[index % 2];
  }
};

}  // namespace jbs::attention
