// Flash attention. A row is one head of one query, and a block takes rows that have the same keys and values, 16 to a
// slab. One wave has each slab, or several share it.
#pragma once

#include "gfx950/attention/probabilities.cuh"

namespace jbs::gfx950 {

template <Features F, int kWaves, class Probabilities, class Products, class Out>
__forceinline__ void flash(const auto& problem, const Products& products, Out* out, float* log_sum_exp) {
  constexpr int kParts = Probabilities::kParts, kSlabs = kWaves / kParts, kRows = 16 * kSlabs;
  constexpr int kKeyMmas = Products::kKeys / 16 / kParts, kChannelMmas = F.head_size / 16 / kParts;
  constexpr int kTerms = Products::kTerms;
  const auto key_of = key_of_line<Products::kElementBytes>;
  __shared__ typename Products::Lds lds;
  __shared__ typename Probabilities::Lds lds_of_slabs[kSlabs][kTerms];

  // The last rows come first, since they see the most keys.
  const int rows = problem.sizes.queries * F.group(), row_blocks = ceil_div(rows, kRows);
  const int first_row = (row_blocks - 1 - blockIdx.x % row_blocks) * kRows,
            kv_head = blockIdx.x / row_blocks % F.kv_heads;
  const Sequence sequence = problem.sequence(blockIdx.x / row_blocks / F.kv_heads);
  const int first_query = first_row / F.group(), last_query = (first_row + kRows - 1) / F.group();
  const Span span = problem.span(sequence, first_query, last_query - first_query + 1);

  const int slab = wave() / kParts, part = wave() % kParts;
  const int row = first_row + 16 * slab + Mma::row(), nearest_row = smaller(row, rows - 1);
  const int token = nearest_row / F.group(), head = kv_head * F.group() + nearest_row % F.group();
  const u32 query_row = problem.query_row(sequence, token, head);
  const auto line = problem.line(sequence, token, head);
  const auto query = products.query(query_row);

  attention::Top<0> top;
  float total = 0;
  Mma::Accumulators results[kChannelMmas] = {};
#pragma nounroll
  for (int first_key = span.start - span.start % Products::kKeys; first_key < span.end; first_key += Products::kKeys) {
    const KeyTile tile{sequence, kv_head, first_key, span};
    products.template fill<kWaves>(lds, problem, tile);
    barrier();

    Mma::Accumulators logits[kKeyMmas];
    float largest = attention::kLowest;
    static_for<kKeyMmas>([&](int i) {
      const int mma = part * kKeyMmas + i;
      const Mma::Accumulators scores = products.scores(lds, tile, query, key_of(mma, Mma::row()));
      static_for<4>([&](int sum) {
        const int key = first_key + key_of(mma, Mma::a_row(sum));
        const float logit = line.rewritten(scores[sum] * problem.sizes.scale, key);
        logits[i][sum] = line.sees(key, line.segment_of(key)) ? logit : attention::kHidden;
        largest = max_or_nan(largest, logits[i][sum]);
      });
    });

    // Probabilities are relative to their own tile's largest, so that a faint tile keeps its bits.
    largest = Probabilities(lds_of_slabs[slab][0], part).largest(largest);
    Codes terms[kTerms];
    static_for<kTerms>([&](int term) {
      Probabilities probabilities(lds_of_slabs[slab][term], part);
      static_for<kKeyMmas>(
          [&](int i) { probabilities.put(part * kKeyMmas + i, Products::probabilities(logits[i] - largest, term)); });
      terms[term] = probabilities.operand();
    });

    // Values of one sum the probabilities as they were rounded.
    const float kept = top.raise(largest), weight = fast_exp2(largest - top.value) / Products::kLargestProbability;
    total *= kept;
    static_for<kTerms>(
        [&](int term) { total = fmaf(Products::weigh(Codes(Products::kOnes), terms[term])[0], weight, total); });
    const float value_weight = weight * products.value_scale(tile);
    static_for<kChannelMmas>([&](int i) {
      const int channel = 16 * (part * kChannelMmas + i) + Mma::row();
      Mma::Accumulators sums{};
      for_each_term_pair<kTerms, Products::kValueTerms, kTerms>([&](int value_term, int term) {
        sums += Products::weigh(lds.values[value_term].read_codes(channel, Mma::group(), Mma::kGroups), terms[term]);
      });
      static_for<4>([&](int sum) { results[i][sum] = fmaf(sums[sum], value_weight, results[i][sum] * kept); });
    });
    barrier();
  }

  if (row >= rows) return;
  const auto normaliser = problem.normaliser(sequence, head, top.value, total);
  if (part == 0 && Mma::group() == 0) log_sum_exp[query_row] = normaliser.log_sum_exp;
  static_for<kChannelMmas>([&](int i) {
    Vector<float, 4> run;
    static_for<4>([&](int sum) { run[sum] = normaliser(results[i][sum]); });
    const int channel = 16 * (part * kChannelMmas + i) + Mma::a_row(0);
    store_vector(out + u64(query_row) * F.head_size + channel, narrow<Out>(run));
  });
}

}  // namespace jbs::gfx950
