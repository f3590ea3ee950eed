// The wide decode kernel computes attention for heads of 512, latent or not, 16 query rows at a time.
//
// One warp has too few registers for such heads, so a CTA's warps share out the channels, and all take the same keys. A
// step is the keys that they take at once. Each warp multiplies its channels of the queries and keys, the warps add up
// those partial scores through shared memory, and each then computes the same softmax and its own channels of the
// result. That is the only barrier of a step.
//
// Keys and values go from global memory straight into the registers of `mma.sync`. A thread has runs of one key
// (step_fragment.cuh), as the first matmul wants. The second wants pairs of keys, so the values are transposed in
// registers. A latent channel is thus read once and decoded once, and a thread ends up with the channels that it read.
#pragma once

#include "common/attention/softmax.cuh"
#include "common/attention/wide/step_fragment.cuh"
#include "common/attention/wide/work.cuh"

namespace jbs::attention {

// `WideDecodeConfig` is the shape of a CTA. jax_blockscale/backends/cuda/attention/wide.py chooses it.
struct WideDecodeConfig {
  int warps;
  int keys;  // the keys in a step
};

// `WideDecodeAttention` is a CTA's work on one chunk of one sequence's keys.
template <WideDecodeConfig D, class T, Features F, class Bias, class Query, class Keys, class Values>
class WideDecodeAttention {
  static constexpr int kChannels = F.value_size / D.warps;
  // Under latent attention, the first warps also take one slice each of the channels that only keys have.
  static constexpr int kKeyChannels = F.is_latent ? 16 : kChannels;
  static constexpr int kKeyWarps = F.is_latent ? (F.head_size - F.value_size) / 16 : D.warps;

  using KeyFragment = StepFragment<Keys, D.keys, kKeyChannels, T, F.terms>;
  using ValueFragment = StepFragment<Values, D.keys, kChannels, T, F.terms>;
  using QuerySlice = Fragment[smaller(F.terms, kExactTerms<Query>)];
  using Scales = Vector<float, D.keys / 4>;

 public:
  __forceinline__ WideDecodeAttention(const WideWork<F, Bias>& work, const Keys& keys, const Values& values)
      : work_(work), keys_(keys), values_(values) {}

  // Runs the online softmax over the chunk. `parity` says which buffer of partial scores is next.
  __forceinline__ void run(const Query* query, u32& parity) {
    const Span span = work_.chunk.keys;
    const auto locate = [&](int first) { return work_.locate(first + lane() % D.keys); };
    const decltype(work_.query_row(0)) rows[] = {work_.query_row(lane() / 4), work_.query_row(lane() / 4 + 8)};

    // Prologue: load the first step and the queries, and look up the second step's pages.
    load(work_.kv_row_index(locate(span.start)));
    PageSlot next = locate(span.start + D.keys);
    load_queries<KeyFragment>(key_queries_, query + F.is_latent * F.value_size + key_column());
    if constexpr (F.is_latent) load_queries<ValueFragment>(latent_queries_, query + warp() * kChannels);

#pragma unroll 1
    for (int first = span.start; first < span.end; first += D.keys, parity ^= 1) {
      // Use up what was loaded, and start loading the next step into the same registers.
      const Scales value_scales = multiply_keys();
      load(work_.kv_row_index(next) + zero_after(value_fragment_.runs[0][0], work_.problem.sizes.batch));
      next = locate(first + 2 * D.keys);

      // Update the softmax, and add the values. Their row scales go into the probabilities, of which there are fewer.
      add_up_scores(parity);
      softmax_.p.exponentiate(rows, first);
      scale_scores(value_scales);
      softmax_.cast();
      multiply_values();
    }
  }

  __forceinline__ void write(const auto& grid) const {
    constexpr int kRun = ValueFragment::kRun, kStride = ValueFragment::kStride;
    const auto vector = [](int i) {
      return (warp() * kChannels + ValueFragment::column(4 * i / kRun) + 4 * i % kRun) / 4;
    };
    static_for<2>([&](int half) {
      const auto channels = [&](int i) {
        Vector<float, 4> own;
        static_for<4>([&](int n) {  // this is the inverse of `first_of_pair`
          const int channel = 4 * i + n, word = channel / (2 * kStride) * kStride + channel % kStride;
          own[n] = softmax_.out.values[4 * word + 2 * half + channel / kStride % 2];
        });
        return own;
      };
      grid.template write<kChannels / 16>(work_, lane() / 4 + 8 * half, softmax_.final_max(half),
                                          softmax_.final_sum(half), vector, channels);
    });
  }

 private:
  static int lane() { return threadIdx.x % 32; }
  static int warp() { return threadIdx.x / 32; }
  static int key_column() { return warp() % kKeyWarps * kKeyChannels; }

  __forceinline__ void load(u32 rows) {
    key_fragment_.load(keys_, rows, key_column());
    value_fragment_.load(values_, rows, warp() * kChannels);
  }

  // Loads the queries' channels from `first` on as A operands, in the order in which a `Layout` has its channels.
  template <class Layout>
  __forceinline__ void load_queries(QuerySlice* slices, const Query* first) const {
    static_for<Layout::kRuns>([&](int run) {
      Layout::load_queries(work_, first, run, [&](int slice, const QuerySlice& terms) {
        static_for<sizeof(terms) / sizeof(Fragment)>([&](int term) { slices[slice][term] = terms[term]; });
      });
    });
  }

  // Calls `visit(n8, slice, terms)` with each of a fragment's B operands, of 16 channels by 8 keys. Returns the scales
  // that those lack, for each of the keys that this thread has scores of.
  template <class Reader, int kCount>
  __forceinline__ static Scales decode(const StepFragment<Reader, D.keys, kCount, T, F.terms>& fragment, auto visit) {
    const auto on_path = [&](auto is_slow) __attribute__((always_inline)) {
      constexpr bool kIsSlow = is_slow.value;
      static_for<kCount / 16 * D.keys / 8>([&](int i) {
        const int n8 = i % (D.keys / 8), slice = i / (D.keys / 8);
        const auto low = fragment.template word<kIsSlow>(n8, 2 * slice);
        const auto high = fragment.template word<kIsSlow>(n8, 2 * slice + 1);
        Pair<u32> terms[sizeof(low) / 4];
        static_for<sizeof(low) / 4>([&](int term) { terms[term] = {low[term], high[term]}; });
        visit(n8, slice, terms);
      });
      return kIsSlow ? 1 : Reader::kDeferredFactor;
    };
    const bool is_slow = Reader::kHasExtremeScales && __any_sync(~0u, fragment.has_extreme_scales());
    const float factor = is_slow ? on_path(Index<Reader::kHasExtremeScales>{}) : on_path(Index<0>{});
    Scales scales;
    static_for<D.keys / 4>(
        [&](int i) { scales[i] = fragment.scale_of(i / 2 * 8 + i % 2 + fragment_column(), factor); });
    return scales;
  }

  // Computes this warp's partial scores, and transposes the values. Returns the scales that those still lack.
  __forceinline__ Scales multiply_keys() {
    auto& scores = softmax_.p.scores;
    scores = {};
    const Scales value_scales = decode(value_fragment_, [&](int n8, int slice, const auto& terms) {
      if constexpr (F.is_latent) add(scores, n8, latent_queries_[slice], terms);
      static_for<2 * ValueFragment::kTerms>(
          [&](int i) { transposed_[n8 / 2][2 * slice + i % 2][i / 2][n8 % 2] = transposed(terms[i / 2][i % 2]); });
    });
    if constexpr (F.is_latent) scale_scores(value_scales);
    // Under latent attention the keys' own channels are plain, so their scales leave the scores so far as they are.
    if (kKeyWarps == D.warps || warp() < kKeyWarps) {
      scale_scores(decode(key_fragment_,
                          [&](int n8, int slice, const auto& terms) { add(scores, n8, key_queries_[slice], terms); }));
    }
    return value_scales;
  }

  __forceinline__ void scale_scores(const Scales& scales) {
    static_for<D.keys / 2>([&](int i) { softmax_.p.scores.values[i] *= scales[i / 4 * 2 + i % 2]; });
  }

  // Replaces each warp's scores by the sum of all, in a fixed order. With two buffers, a warp that runs ahead into the
  // next step overwrites nothing that another still reads.
  __forceinline__ void add_up_scores(u32 parity) {
    __shared__ Vector<float, 4> by_warp[2][D.warps][D.keys / 8][32];
    float* scores = softmax_.p.scores.values;
    static_for<D.keys / 8>([&](int n8) {
      const float* own = scores + 4 * n8;
      store_vector(&by_warp[parity][warp()][n8][lane()], Vector<float, 4>{own[0], own[1], own[2], own[3]});
    });
    __syncthreads();
    static_for<D.warps * D.keys / 8>([&](int i) {
      const int from = i % D.warps, n8 = i / D.warps;
      const auto part = load_vector<Vector<float, 4>>(&by_warp[parity][from][n8][lane()]);
      static_for<4>([&](int n) { scores[4 * n8 + n] = from == 0 ? part[n] : scores[4 * n8 + n] + part[n]; });
    });
  }

  __forceinline__ void multiply_values() {
    static_for<D.keys / 16>([&](int tile) {
      static_for<kChannels / 8>(
          [&](int n8) { add(softmax_.out, n8, softmax_.p.operand[tile], transposed_[tile][n8]); });
    });
  }

  // Adds a matmul to one n8 fragment of `accumulator`.
  static void add(auto& accumulator, int n8, const auto& rows, const auto& columns) {
    Vector<float, 4> own;
    static_for<4>([&](int i) { own[i] = accumulator.values[4 * n8 + i]; });
    add_terms<T, F.terms>(own, rows, columns);
    static_for<4>([&](int i) { accumulator.values[4 * n8 + i] = own[i]; });
  }

  const WideWork<F, Bias>& work_;
  const Keys keys_;
  const Values values_;

  KeyFragment key_fragment_;
  ValueFragment value_fragment_;
  QuerySlice key_queries_[kKeyChannels / 16], latent_queries_[kChannels / 16];
  Pair<u32> transposed_[D.keys / 16][kChannels / 8][ValueFragment::kTerms];  // the values, as B operands
  Softmax16Bit<F, D.keys, kChannels, T> softmax_;
};

template <WideDecodeConfig D, class T, Features F, class Bias, class Query, class Keys, class Values>
__forceinline__ void wide_decode(const auto& grid, const Query* query, const Keys& keys, const Values& values) {
  u32 parity = 0;
  grid.for_each([&](const WideWork<F, Bias>& work) __attribute__((always_inline)) {
    WideDecodeAttention<D, T, F, Bias, Query, Keys, Values> attention(work, keys, values);
    attention.run(query, parity);
    attention.write(grid);
  });
}

}  // namespace jbs::attention
