// This is Hopper's kernel for latent attention with up to 16 query rows. An SM has two consumer warpgroups, in one
// CTA or in two. Each runs a softmax of its own over whole tiles of keys.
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
  static constexpr int kConsumers = Scores::kConsumers, kConsumerRegisters = 232, kProducerRegisters = 40;
  using Consumer = LatentConsumer<kConsumers>;

  struct ConsumerShared {
    union {
      typename Scores::Tile tile;
      float results[kLatentRows][F.value_size + 4];  // padded, so that rows start in different banks
    };
    ActivationTile<kLatentRows> probabilities;
    Vector<float, 4> by_warp[kLatentRows];  // each row's maxima, or at the end its sums
    float row_max[kLatentRows];
  };

 public:
  struct Shared {
    ConsumerShared consumers[kConsumers];
    typename Scores::Queries queries;
    [[no_unique_address]] typename Scores::Shared scores;
  };

  __forceinline__ static void run(const auto& grid, const auto* query, const auto& keys, const auto& values) {
    extern __shared__ __align__(1024) u8 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    if constexpr (Scores::kHasProducer) {
      if (threadIdx.x == 0) shared.scores.init();
      __syncthreads();
      if (warpgroup_index() == kConsumers) {
        shrink_registers<kProducerRegisters>();
        return Scores::produce(grid, keys, values, shared.scores);
      }
      grow_registers<kConsumerRegisters>();
    }

    Scores scores(keys, values, shared.scores);
    const Consumer consumer;
    ConsumerShared& own = shared.consumers[consumer.index];
    grid.for_each([&](const auto& work) __attribute__((always_inline)) {
      constexpr int kStride = kConsumers * kWideTile;
      const Span span = work.chunk.keys, unmasked = overlap(work.problem.common_span(work.chunk.sequence), span);
      scores.start(work, query, shared.queries);
      LatentDecodeAttention attention(consumer, own);
#pragma unroll 1
      for (int first = span.start + consumer.index * kWideTile; first < span.end; first += kStride) {
        LatentScores logits = scores.multiply(work, first, shared.queries, own.tile);
        transform_and_mask(logits.scores, work, first, unmasked.covers(first, kWideTile));
        attention.update_softmax(logits);
        attention.add_values([&]() __attribute__((always_inline)) { scores.load(work, first + kStride); });
      }
      attention.store_results();
      Consumer::sync_all();
      write(shared, grid, work);
      Consumer::sync_all();
    });
  }

 private:
  LatentDecodeAttention(Consumer consumer, ConsumerShared& shared) : consumer_(consumer), shared_(shared) {}

  // Returns which of this thread's rows an accumulator's element belongs to, and the number of such a row in the CTA.
  static constexpr int own_row_of(int index) { return index / 4 * 2 + index % 2; }
  static int row_of(int own_row) { return own_row / 2 * 8 + fragment_column() + own_row % 2; }

  __forceinline__ static void transform_and_mask(Accumulator<kLatentRows>& logits, const auto& work, int first_key,
                                                 bool is_unmasked) {
    const auto each = [&](auto change) {
      static_for<kOwnScores>([&](int i) {
        const int key = first_key + Scores::key_at(fragment_row() + i / 2 % 2 * 8);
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
    if (consumer_.any(needs_rescale)) {
      rescale(logits.scores);
      sums = store_probabilities(logits);
      consumer_.sync();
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
      operand[pair % 2 * 2 + pair / 2] = probability_terms<T, 1>(scaled)[0];
    });
    store_transposed(own_probabilities_, operand);
    fence_async_proxy();
    return sums;
  }

  // Reduces a number of each row over each warp, and leaves the results in `by_warp`.
  __forceinline__ void share_by_warp(Vector<float, kOwnRows> own, auto combine) const {
    static_for<kOwnRows>([&](int row) {
      static_for<3>([&](int level) { own[row] = combine(own[row], __shfl_xor_sync(~0u, own[row], 4 << level)); });
      if (threadIdx.x % 32 < 4) shared_.by_warp[row_of(row)][warpgroup_thread() / 32] = own[row];
    });
    consumer_.sync();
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
    const u64 a = Descriptor(&shared_.tile).swizzled(0), b = Descriptor(&shared_.probabilities).swizzled(0);
    static_for<kAtoms>([&](int atom) { pin(out_[atom]); });
    begin_mma_group();
    static_for<kWideTile / 16 * kAtoms>([&](int i) {
      const int atom = i / 4, slice = i % 4;
      multiply_values<true>(out_[atom], advanced(a, (atom * kWideTile + 16 * slice) * kSwizzleBytes),
                            advanced(b, slice * kSliceBytes));
    });
    commit_mma_group();
    meanwhile();
    wait_for_mma_groups<0>();
    static_for<kAtoms>([&](int atom) { pin(out_[atom]); });
  }

  // Leaves this warpgroup's results in the place of its tile. Decoded channels that are stored together lie 32 apart,
  // in one bank, so each vector's four are permuted by the number of its group of 32.
  __forceinline__ void store_results() {
    share_by_warp(row_sum_, [](float a, float b) { return a + b; });
    if (warpgroup_thread() < 4)
      static_for<kOwnRows>([&](int row) { shared_.row_max[row_of(row)] = row_max_[row].value; });
    static_for<kAtoms * kOwnScores>([&](int n) {
      const int atom = n / kOwnScores, i = n % kOwnScores;
      const int channel = Scores::channel_at(64 * atom + fragment_row() + i / 2 % 2 * 8);
      shared_.results[row_of(own_row_of(i))][channel ^ channel / 32 % 4] = out_[atom].values[i];
    });
  }

  // Adds up the consumers' results in a fixed order, and writes them.
  __forceinline__ static void write(const Shared& shared, const auto& grid, const auto& work) {
    constexpr int kRowThreads = Consumer::kAllThreads / kLatentRows, kVectors = F.value_size / 4 / kRowThreads;
    const int row = threadIdx.x / kRowThreads;
    float row_max = kLowest, row_sum = 0, weights[kConsumers];
    static_for<kConsumers>([&](int n) { row_max = fmaxf(row_max, shared.consumers[n].row_max[row]); });
    static_for<kConsumers>([&](int n) {
      const auto sums = load_vector<Vector<float, 4>>(&shared.consumers[n].by_warp[row]);
      weights[n] = kConsumers == 1 ? 1 : fast_exp2(shared.consumers[n].row_max[row] - row_max);
      row_sum = fmaf(sums[0] + sums[1] + sums[2] + sums[3], weights[n], row_sum);
    });
    const auto vector = [](int i) { return threadIdx.x % kRowThreads / 8 * 8 * kVectors + 8 * i + threadIdx.x % 8; };
    const auto channels = [&](int i) {
      Vector<float, 4> sum{};
      static_for<kConsumers>([&](int n) {
        const auto own = load_vector<Vector<float, 4>>(&shared.consumers[n].results[row][4 * vector(i)]);
        static_for<4>([&](int c) { sum[c] = fmaf(own[c ^ i % 4], weights[n], sum[c]); });
      });
      return sum;
    };
    grid.template write<kVectors>(work, row, row_max, row_sum, vector, channels);
  }

  const Consumer consumer_;
  ConsumerShared& shared_;
  const SmemAddress own_probabilities_ = shared_.probabilities.vector_at(threadIdx.x % 16, warpgroup_thread() / 16);
  RowMax<8> row_max_[kOwnRows];
  Vector<float, kOwnRows> row_sum_{};
  Accumulator<kLatentRows> out_[kAtoms]{};
};

}  // namespace jbs::attention
