// This is the flash attention kernel for gfx950, which serves both prefill and decode.
//
// A query row is one head of one query, and an M tile is 16 query rows. A workgroup takes M tiles of one GQA group,
// which have the same keys and values. Each M tile has `kTileWaves` waves. Where that is more than one, they split its
// keys in the first matmul and its channels in the second (probabilities.cuh).
//
// LDS has one tile of keys and values, which all waves fill and then read. The waves wait for each other after filling
// it, and again before the next fill.
#pragma once

#include "gfx950/attention/probabilities.cuh"

namespace jbs::gfx950 {

template <Features F, int kWaves, class Probabilities, class Mainloop, class Out>
__forceinline__ void flash(const auto& problem, const Mainloop& mainloop, Out* out, float* log_sum_exp) {
  constexpr int kTileWaves = Probabilities::kTileWaves, kMTiles = kWaves / kTileWaves, kRows = 16 * kMTiles;
  constexpr int kKeyMmas = Mainloop::kKeys / 16 / kTileWaves, kChannelMmas = F.head_size / 16 / kTileWaves;
  constexpr int kTerms = Mainloop::kTerms;
  const auto key_of = key_of_row<Mainloop::kElementBytes>;
  __shared__ typename Mainloop::Lds lds;
  __shared__ typename Probabilities::Lds probability_lds[kMTiles][kTerms];

  // Find this workgroup's query rows. The last rows come first, since they see the most keys.
  const int rows = problem.sizes.queries * F.gqa_group(), row_blocks = ceil_div(rows, kRows);
  const int first_row = (row_blocks - 1 - blockIdx.x % row_blocks) * kRows;
  const int kv_head = blockIdx.x / row_blocks % F.kv_heads;
  const Sequence sequence = problem.sequence(blockIdx.x / row_blocks / F.kv_heads);
  const int first_query = first_row / F.gqa_group(), last_query = (first_row + kRows - 1) / F.gqa_group();
  const Span span = problem.span(sequence, first_query, last_query - first_query + 1);

  // Prologue: load this lane's query row.
  const int m_tile = wave() / kTileWaves, tile_wave = wave() % kTileWaves;
  const int row = first_row + 16 * m_tile + Mma::row(), nearest_row = smaller(row, rows - 1);
  const int token = nearest_row / F.gqa_group(), head = kv_head * F.gqa_group() + nearest_row % F.gqa_group();
  const u32 row_index = problem.query_row_index(sequence, token, head);
  const auto query_row = problem.query_row(sequence, token, head);
  const auto query = mainloop.query(row_index);

  attention::RowMax<0> row_max;
  float row_sum = 0;
  Mma::Accumulators out_accumulators[kChannelMmas] = {};
#pragma nounroll
  for (int first_key = span.start - span.start % Mainloop::kKeys; first_key < span.end; first_key += Mainloop::kKeys) {
    // Load the keys and values into LDS.
    const KeyTile tile{sequence, kv_head, first_key, span};
    mainloop.template fill<kWaves>(lds, problem, tile);
    barrier();

    // Compute, transform and mask the logits.
    Mma::Accumulators logits[kKeyMmas];
    float tile_max = attention::kLowest;
    static_for<kKeyMmas>([&](int i) {
      const int mma = tile_wave * kKeyMmas + i;
      const Mma::Accumulators scores = mainloop.scores(lds, tile, query, key_of(mma, Mma::row()));
      static_for<4>([&](int element) {
        const int key = first_key + key_of(mma, Mma::a_row(element));
        const float logit = query_row.transformed(scores[element] * problem.sizes.scale, key);
        logits[i][element] = query_row.sees(key, query_row.segment_of(key)) ? logit : attention::kMasked;
        tile_max = max_or_nan(tile_max, logits[i][element]);
      });
    });

    // Compute the probabilities. They are relative to their own tile's max, so that a faint tile keeps its bits.
    tile_max = Probabilities(probability_lds[m_tile][0], tile_wave).tile_max(tile_max);
    Codes terms[kTerms];
    static_for<kTerms>([&](int term) {
      Probabilities probabilities(probability_lds[m_tile][term], tile_wave);
      static_for<kKeyMmas>([&](int i) {
        probabilities.put(tile_wave * kKeyMmas + i, Mainloop::probabilities(logits[i] - tile_max, term));
      });
      terms[term] = probabilities.operand();
    });

    // Update the softmax. Multiplying by values of one sums the probabilities as they were rounded.
    const float rescale = row_max.update(tile_max);
    const float weight = fast_exp2(tile_max - row_max.value) / Mainloop::kMaxProbability;
    row_sum *= rescale;
    static_for<kTerms>([&](int term) {
      row_sum = fmaf(Mainloop::multiply_values(Codes(Mainloop::kOnes), terms[term])[0], weight, row_sum);
    });

    // Multiply by the values from zero, and promote that to the output's accumulators.
    const float value_weight = weight * mainloop.value_scale(tile);
    static_for<kChannelMmas>([&](int i) {
      const int channel = 16 * (tile_wave * kChannelMmas + i) + Mma::row();
      Mma::Accumulators accumulator{};
      for_each_term_pair<kTerms, Mainloop::kValueTerms, kTerms>([&](int value_term, int term) {
        accumulator += Mainloop::multiply_values(lds.values[value_term].read_codes(channel, Mma::group(), Mma::kGroups),
                                                 terms[term]);
      });
      static_for<4>([&](int element) {
        out_accumulators[i][element] = fmaf(accumulator[element], value_weight, out_accumulators[i][element] * rescale);
      });
    });
    barrier();
  }

  // Epilogue: normalise and store.
  if (row >= rows) return;
  const auto normaliser = problem.normaliser(sequence, head, row_max.value, row_sum);
  if (tile_wave == 0 && Mma::group() == 0) log_sum_exp[row_index] = normaliser.log_sum_exp;
  static_for<kChannelMmas>([&](int i) {
    Vector<float, 4> run;
    static_for<4>([&](int element) { run[element] = normaliser(out_accumulators[i][element]); });
    const int channel = 16 * (tile_wave * kChannelMmas + i) + Mma::a_row(0);
    store_vector(out + u64(row_index) * F.head_size + channel, narrow<Out>(run));
  });
}

}  // namespace jbs::gfx950
