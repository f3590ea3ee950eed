// A `StepFragment` is what one thread holds of a step's keys or values, between loading them and decoding them into MMA
// operands.
//
// A warp has `kChannels` channels of `kKeys` keys. A quad of lanes has every eighth key, and each lane whole runs of
// that (qkv_reader.cuh). A word is two decoded channels. A slice, which one MMA takes, is two words from each lane of a
// quad. The channels are then out of order, which a dot product does not mind if the queries' are in the same one.
#pragma once

#include "common/attention/operands.cuh"
#include "common/attention/wide/work.cuh"
#include "common/ptx/warpgroup.cuh"

namespace jbs::attention {

// T is the type of the MMAs' operands, which have up to `kMostTerms` terms.
template <class Reader, int kKeys, int kChannels, class T, int kMostTerms>
struct StepFragment {
  using Decoder = Operand<Reader, T, kMostTerms, false>;
  static constexpr int kTerms = Decoder::kTerms, kSlices = kChannels / 16, kStride = Reader::kPairStride;
  // A run has 16 bytes or so, and is either whole scale blocks or lies within one.
  static constexpr int kRun = smaller(kChannels / 4, Reader::kBits == 6 ? 16 : larger(128 / Reader::kBits, 8));
  static constexpr int kRuns = kChannels / 4 / kRun, kRunWords = kRun / 2;

  typename Reader::template Run<kRun> runs[kKeys / 8][kRuns];
  float row_scale;  // that of this lane's key

  // Returns the column at which a run of one lane of a quad starts, among the warp's channels.
  static int column(int run, int quad_lane = threadIdx.x % 4) { return (4 * run + quad_lane) * kRun; }
  // Returns the place of a word's first channel in its run. The second is `kStride` further on.
  static constexpr int place_of(int word) { return first_of_pair<Reader>(word % kRunWords); }

  // Starts the loads. Each lane gives the row index of one key in `rows`.
  __forceinline__ void load(const Reader& reader, u32 rows, int first_column = 0) {
    row_scale = reader.row_scale(rows);
    static_for<kKeys / 8>([&](int n8) {
      const u32 row = __shfl_sync(~0u, rows, 8 * n8 + threadIdx.x % 32 / 4);
      static_for<kRuns>([&](int run) {
        runs[n8][run] = reader.template load<kRun, true>(row, first_column + column(0), 4 * kRun * run);
      });
    });
  }

  // Returns whether this thread has an MX scale that only the slow path decodes. Trained models hardly ever do.
  __forceinline__ bool has_extreme_scales() const {
    u32 extremity = 0;
    if constexpr (Reader::kHasExtremeScales) {
      static_for<kKeys / 8 * kRuns>(
          [&](int i) { extremity = max(extremity, scale_extremity(runs[i / kRuns][i % kRuns].scales)); });
    }
    return extremity > kModerateScales;
  }

  // Returns the terms of a word of this thread's key number `n8`. They lack the row's scale, and unless `kIsSlowPath`,
  // the reader's deferred factor.
  template <bool kIsSlowPath>
  __forceinline__ Vector<u32, kTerms> word(int n8, int index) const {
    const auto& run = runs[n8][index / kRunWords];
    const int place = place_of(index);
    if constexpr (kIsSlowPath) return Decoder::pair(run, place, run, place + kStride, 1.f);
    return Decoder::pair(run, place, run, place + kStride);
  }

  // Returns `factor` times the row scale of one of the warp's keys.
  float scale_of(int key, float factor) const {
    return Reader::kHasRowScales ? __shfl_sync(~0u, factor * row_scale, key) : factor;
  }

  // Loads the channels of one run from a work's 16 query rows, and calls `visit(slice, terms)` with each A operand that
  // they make. `first` points at the warp's first channel in the array of queries.
  template <Features F, class Bias, class Query>
  __forceinline__ static void load_queries(const WideWork<F, Bias>& work, const Query* first, int run, auto visit) {
    using Queries = Operand<PlainReader<Query, kChannels, kChannels>, T, kMostTerms, false>;
    const auto load = [&](int half) {
      const Query* row = first + u64(work.query_row_index(threadIdx.x % 32 / 4 + 8 * half)) * F.head_size;
      return typename Queries::Reader{row}.template load<kRun>(0, column(run));
    };
    const decltype(load(0)) halves[] = {load(0), load(1)};
    static_for<kRunWords / 2>([&](int slice) {
      Fragment operand[Queries::kTerms];
      static_for<4>([&](int i) {
        const int place = place_of(2 * slice + i / 2);
        const auto terms = Queries::pair(halves[i % 2], place, halves[i % 2], place + kStride);
        static_for<Queries::kTerms>([&](int term) { operand[term][i] = terms[term]; });
      });
      visit(run * kRunWords / 2 + slice, operand);
    });
  }
};

}  // namespace jbs::attention
