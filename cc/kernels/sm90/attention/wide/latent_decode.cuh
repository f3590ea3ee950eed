// This is Hopper's kernel for latent attention with up to 16 query rows. A CTA is one warpgroup, and an SM has two.
//
// Both matmuls are transposed, so that the query rows are wgmma's N. Its M of 64 is a tile's keys in the first
// (latent_scores.cuh), and channels in the second, which reads the values and the probabilities from shared memory. A
// thread has four query rows: in the first matmul for two keys, and in the second for 16 channels. The wgmma wrapper
// `multiply_values` is in the generated source.
#pragma once

#include "sm90/attention/wide/latent_scores.cuh"

namespace jbs::attention {

template <class T, Features F, class Scores>
class LatentDecodeAttention {
  static constexpr int kAtoms = F.value_size / 64, kOwnRows = 4, kOwnScores = kLatentRows / 2;

 public:
  struct Shared {
    union {
      typename Scores::Tile tile;
      float results[kLatentRows][F.value_size + 4];  // padded, so that rows start in different banks
    };
    typename Scores::Queries queries;
    ActivationTile<kLatentRows> probabilities;
    Vector<float, 4> by_warp[kLatentRows];  // each row's maxima, or at the end its sums
    float row_max[kLatentRows];
  };

  __forceinline__ static void run(const auto& grid, const auto* query, const auto& keys, const auto& values) {
    extern __shared__ __align__(1024) u8 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    grid.for_each([&](const auto& work) __attribute__((always_inline)) {
      const Span span = work.chunk.keys, unmasked = overlap(work.problem.common_span(work.chunk.sequence), span);
      Scores scores(work, query, keys, values, shared.queries);
      LatentDecodeAttention attention(shared);
#pragma unroll 1
      for (int first = span.start; first < span.end; first += kWideTile) {
        LatentScores logits = scores.multiply(work, first, shared.queries, shared.tile);
        transform_and_mask(logits.scores, work, first, unmasked.covers(first, kWideTile));
        attention.update_softmax(logits);
        attention.add_values([&]() __attribute__((always_inline)) { scores.load(work, first + kWideTile); });
      }
      attention.write(grid, work);
    });
  }

 private:
  explicit LatentDecodeAttention(Shared& shared) : shared_(shared) {}

  // Returns which of this thread's rows an accumulator's element belongs to, and the number of such a row in the CTA.
  static constexpr int own_row_of(int index) { return index / 4 * 2 + index % 2; }
  static int row_of(int own_row) { return own_row / 2 * 8 + fragment_column() + own_row % 2; }

  __forceinline__ static void transform_and_mask(Accumulator<kLatentRows>& logits, const auto& work, int first_key,
                                                 bool is_unmasked) {
    const auto each = [&](auto change) {
      static_for<kOwnScores>([&](int i) {
        const int key = first_key + fragment_row() + i / 2 % 2 * 8;
        logits.values[i] = change(logits.values[i], work.query_row(row_of(own_row_of(i))), key);
      });
    };
    each([&](float score, const auto& row, int key) { return row.transformed(score * row.sizes.scale, key); });
    if (is_unmasked && !F.has_segments) return;
    each([&](float logit, const auto& row, int key) { return row.sees(key, row.segment_of(key)) ? logit : kMasked; });
  }

  // Leaves a tile's probabilities in shared memory. All warps must use the same row maxima. Those seldom change, so the
  // warps go ahead with the old ones, and learn at the barrier whether to start again.
  __forceinline__ void update_softmax(const LatentScores& logits) {
    bool needs_rescale = false;
    static_for<kOwnScores>(
        [&](int i) { needs_rescale |= row_max_[own_row_of(i)].needs_rescale(logits.scores.values[i]); });
    Vector<float, kOwnRows> sums = store_probabilities(logits);
    if (__syncthreads_or(needs_rescale)) {
      rescale(logits.scores);
      sums = store_probabilities(logits);
      __syncthreads();
    }
    static_for<kOwnRows>([&](int row) { row_sum_[row] += sums[row]; });
  }

  // Stores the probabilities, times the values' row scales, and returns this thread's part of each row's sum.
  __forceinline__ Vector<float, kOwnRows> store_probabilities(const LatentScores& logits) const {
    Vector<float, kOwnRows> sums{};
    Fragment operand;
    static_for<4>([&](int pair) {
      Pair<float> scaled;
      static_for<2>([&](int n) {
        const int i = 2 * pair + n;
        const float probability = fast_exp2(logits.scores.values[i] - row_max_[own_row_of(i)].value);
        sums[own_row_of(i)] += probability;
        scaled[n] = probability * logits.value_scales[pair % 2];
      });
      operand[pair % 2 * 2 + pair / 2] = transposed(probability_terms<T, 1>(scaled)[0]);
    });
    store_fragment(shared_.probabilities.vector_at(threadIdx.x % 16, threadIdx.x / 16), operand);
    fence_async_proxy();
    return sums;
  }

  // Reduces a number of each row over each warp, and leaves the results in `by_warp`.
  __forceinline__ void share_by_warp(Vector<float, kOwnRows> own, auto combine) const {
    static_for<kOwnRows>([&](int row) {
      static_for<3>([&](int level) { own[row] = combine(own[row], __shfl_xor_sync(~0u, own[row], 4 << level)); });
      if (threadIdx.x % 32 < 4) shared_.by_warp[row_of(row)][threadIdx.x / 32] = own[row];
    });
    __syncthreads();
  }

  __forceinline__ void rescale(const Accumulator<kLatentRows>& logits) {
    Vector<float, kOwnRows> factors, largest{kLowest, kLowest, kLowest, kLowest};
    static_for<kOwnScores>([&](int i) { largest[own_row_of(i)] = fmaxf(largest[own_row_of(i)], logits.values[i]); });
    share_by_warp(largest, [](float a, float b) { return fmaxf(a, b); });
    static_for<kOwnRows>([&](int row) {
      const auto all = load_vector<Vector<float, 4>>(&shared_.by_warp[row_of(row)]);
      factors[row] = row_max_[row].update(fmaxf(fmaxf(all[0], all[1]), fmaxf(all[2], all[3])));
      row_sum_[row] *= factors[row];
    });
    static_for<kAtoms * kOwnScores>(
        [&](int i) { out_[i / kOwnScores].values[i % kOwnScores] *= factors[own_row_of(i % kOwnScores)]; });
  }

  // Adds the values, transposed, times the probabilities to `out_`, and calls `meanwhile` while those MMAs run.
  __forceinline__ void add_values(auto meanwhile) {
    const Descriptor a(&shared_.tile), b(&shared_.probabilities);
    static_for<kAtoms>([&](int atom) { pin(out_[atom]); });
    begin_mma_group();
    static_for<kWideTile / 16 * kAtoms>([&](int i) {
      const int atom = i % kAtoms, slice = i / kAtoms;
      multiply_values<true>(out_[atom], a.swizzled((atom * kWideTile + 16 * slice) * kSwizzleBytes),
                            b.swizzled(slice * kSliceBytes));
    });
    commit_mma_group();
    meanwhile();
    wait_for_mma_groups<0>();
    static_for<kAtoms>([&](int atom) { pin(out_[atom]); });
  }

  // Stores the results, which first go through shared memory to be put in order. Eight threads then take each row.
  __forceinline__ void write(const auto& grid, const auto& work) {
    share_by_warp(row_sum_, [](float a, float b) { return a + b; });
    if (threadIdx.x < 4) static_for<kOwnRows>([&](int row) { shared_.row_max[row_of(row)] = row_max_[row].value; });
    static_for<kAtoms * kOwnScores>([&](int n) {
      const int atom = n / kOwnScores, i = n % kOwnScores;
      const int channel = Scores::channel_at(64 * atom + fragment_row() + i / 2 % 2 * 8);
      shared_.results[row_of(own_row_of(i))][channel] = out_[atom].values[i];
    });
    __syncthreads();

    const int row = threadIdx.x / 8;
    const auto sums = load_vector<Vector<float, 4>>(&shared_.by_warp[row]);
    const auto vector = [](int i) { return 8 * i + threadIdx.x % 8; };
    const auto channels = [&](int i) { return load_vector<Vector<float, 4>>(&shared_.results[row][4 * vector(i)]); };
    grid.template write<F.value_size / 32>(work, row, shared_.row_max[row], sums[0] + sums[1] + sums[2] + sums[3],
                                           vector, channels);
    __syncthreads();
  }

  Shared& shared_;
  RowMax<8> row_max_[kOwnRows];
  Vector<float, kOwnRows> row_sum_{};
  Accumulator<kLatentRows> out_[kAtoms]{};
};

}  // namespace jbs::attention
