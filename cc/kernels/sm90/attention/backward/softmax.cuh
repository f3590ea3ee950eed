// `SoftmaxGradient` turns a step's S and dP into P and dS, in the accumulators of the matmuls that gave them.
//
// All four are transposed, so a thread has parts of two keys' rows, eight apart. `half` is 0 or 1, and picks one.
#pragma once

#include "common/attention/probabilities.cuh"
#include "sm90/attention/backward/config.cuh"

namespace jbs::attention {

// A `KeyRow` is a key, and what says which queries see it.
struct KeyRow {
  int key;
  Span queries;
  int segment;
};

template <Features F, int kQueries, class T>
struct SoftmaxGradient {
  Accumulator<kQueries> scores, gradients;       // S and then P; dP and then dS
  Fragment p[kQueries / 16], ds[kQueries / 16];  // the operands of the later matmuls
  int segments[kQueries / 32];                   // the queries' segment ids, spread over the lanes

  __forceinline__ void load_segments(const auto& problem, int sequence, int first_query) {
    if constexpr (F.has_segments) {
      const int queries = problem.sizes.queries, *ids = problem.query_segments + u64(sequence) * queries;
      static_for<kQueries / 32>(
          [&](int i) { segments[i] = __ldg(&ids[min(first_query + 32 * i + int(threadIdx.x % 32), queries - 1)]); });
    }
  }

  // Computes P. With a soft cap this needs dP too, which it multiplies by the slope of the tanh while it has that.
  __forceinline__ void exponentiate(const Sizes& sizes, const QueryStatistics<kQueries>& statistics) {
    static_for<kQueries / 2>([&](int i) {
      float &score = scores.values[i], &gradient = gradients.values[i];
      if constexpr (F.has_soft_cap) {
        score = fast_tanh(score * sizes.scale * sizes.inverse_cap);
        gradient = (gradient - of_query(statistics.delta, i)) * fmaf(-score, score, 1);
      }
      score = fast_exp2(fmaf(score, F.has_soft_cap ? sizes.cap : sizes.scale, -of_query(statistics.log_sum_exp, i)));
    });
  }

  // Sets P to zero, whatever it holds, where the query does not see the key. Without a dense mask, only the
  // tiles at the edge of a window, a length or a segment pay for this.
  __forceinline__ void mask(const auto& problem, const KeyRow (&rows)[2], int sequence, int head, int first_query) {
    bool sees_all =
        !F.has_mask && rows[0].queries.covers(first_query, kQueries) && rows[1].queries.covers(first_query, kQueries);
    if constexpr (F.has_segments) {
      const int common = __shfl_sync(~0u, rows[0].segment, 0);
      sees_all &= rows[0].segment == common && rows[1].segment == common;
      static_for<kQueries / 32>([&](int i) { sees_all &= segments[i] == common; });
    }
    if (__all_sync(~0u, sees_all)) return;

    const DenseShape& shape = problem.sizes.mask;
    static_for<kQueries / 4>([&](int n) {
      const int column = n / 2 * 8 + n % 2 + fragment_column(), query = first_query + column;
      const int segment = F.has_segments ? __shfl_sync(~0u, segments[n / 8], column) : 0;
      static_for<2>([&](int half) {
        const KeyRow& row = rows[half];
        bool sees = row.queries.has(query) && row.segment == segment;
        if constexpr (F.has_mask) sees &= problem.mask[shape.row_offset(sequence, head, query) + shape.column(row.key)];
        float& score = scores.values[n / 2 * 4 + 2 * half + n % 2];
        score = sees ? score : 0;
      });
    });
  }

  // Computes dS, but for the factor of the scale.
  __forceinline__ void differentiate(const QueryStatistics<kQueries>& statistics) {
    static_for<kQueries / 2>([&](int i) {
      if constexpr (!F.has_soft_cap) gradients.values[i] -= of_query(statistics.delta, i);
      gradients.values[i] *= scores.values[i];
    });
  }

  __forceinline__ void cast_p() { cast(p, scores); }
  __forceinline__ void cast_ds() { cast(ds, gradients); }

 private:
  __forceinline__ static void cast(Fragment (&operand)[kQueries / 16], const Accumulator<kQueries>& from) {
    static_for<kQueries / 4>([&](int i) {
      operand[i / 4][i % 4] = probability_terms<T, 1>({from.values[2 * i], from.values[2 * i + 1]})[0];
    });
  }

  // Returns the statistic of the query that an accumulator's element `index` belongs to.
  static float of_query(const float* statistic, int index) {
    return load_vector<Pair<float>>(statistic + index / 4 * 8 + fragment_column())[index % 2];
  }
};

}  // namespace jbs::attention
