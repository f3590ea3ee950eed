// What becomes of a tile's sums. A thread takes runs of neighbouring channels, as in common/epilogue/standalone.cuh.
#pragma once

#include "common/epilogue/standalone.cuh"
#include "gfx950/matmul/scheduler.cuh"

namespace jbs::gfx950 {

using OutputVector = Vector<float, kRunLength>;

// A thread's runs are all in one column of the tile.
template <Tiling C>
struct ThreadMap {
  static constexpr int kRowThreads = C.block_n / kRunLength, kRowsAtOnce = C.threads() / kRowThreads;
  static_assert(C.threads() % kRowThreads == 0 && C.block_m % kRowsAtOnce == 0);

  static int column() { return threadIdx.x % kRowThreads * kRunLength; }

  // `visit(row, site)`. Lanes outside the product come along, since a quantized output needs whole waves.
  __forceinline__ static void for_each(const Work& work, auto visit) {
#pragma nounroll
    for (int first = 0; first < work.m; first += kRowsAtOnce) {
      const int row = first + threadIdx.x / kRowThreads;
      const int room = row < work.m ? work.n - column() : Site::kOutside;
      visit(row, Site{work.batch, work.first_m + row, work.first_n + column(), room});
    }
  }
};

// Float32 sums for each split of K, as [splits * batch * tokens, channels in whole runs].
template <class Float>
struct Workspace {
  Float* partials;

  Float* at(const ProblemShape& problem, int split, Site site) const {
    const u64 row = (u64(split) * problem.batch + site.batch) * problem.m + site.m;
    return partials + row * round_up(problem.n, kRunLength) + site.n;
  }

  template <Tiling C>
  __forceinline__ void finish(const ProblemShape& problem, const Work& work, auto accumulators_at) const {
    ThreadMap<C>::for_each(work, [&](int row, Site site) {
      if (site.room > 0) store_vector(at(problem, work.split, site), accumulators_at(row, site));
    });
  }

  // In a fixed order.
  __forceinline__ OutputVector total(const ProblemShape& problem, Site site) const {
    OutputVector total{};
    for (int split = 0; split < problem.splits && site.room > 0; ++split) {
      const OutputVector partial = load_vector<OutputVector>(at(problem, split, site));
      static_for<kRunLength>([&](int i) { total[i] += partial[i]; });
    }
    return total;
  }
};

// `row_scales` and `bias` are [matrices, channels], or else nullptr.
template <class Functor, class RowScales, class Bias, class Inputs, class Outputs>
struct Epilogue {
  RowScales row_scales;
  Bias bias;
  Inputs inputs;
  Outputs outputs;

  template <Tiling C>
  __forceinline__ void finish(const ProblemShape& problem, const Work& work, auto accumulators_at) const {
    const OutputVector scales = per_column<C>(row_scales, 1.f, problem, work),
                       offsets = per_column<C>(bias, -0.f, problem, work);
    const auto writers = outputs.apply([&]<class... Output>(const Output&... each) {
      return Tuple<ZeroingWriter<Output>...>{{each, work.is_zero}...};
    });
    ThreadMap<C>::for_each(work, [&](int row, Site site) {
      RegisterReader accumulated{accumulators_at(row, site)};
      static_for<kRunLength>(
          [&](int i) { accumulated.values[i] = fmaf(accumulated.values[i], scales[i], offsets[i]); });
      apply_to_run<Functor>(site, accumulated, inputs, writers);
    });
  }

 private:
  struct RegisterReader {
    OutputVector values;

    template <int>
    OutputVector load(Site) const {
      return values;
    }
  };

  template <class Output>
  struct ZeroingWriter {
    Output output;
    bool is_zero;

    __forceinline__ void store(Site site, auto results) const {
      if (is_zero) results = {};
      output.store(site, results);
    }
  };

  template <Tiling C>
  __forceinline__ static OutputVector per_column(auto array, float otherwise, const ProblemShape& problem,
                                                 const Work& work) {
    OutputVector values;
    static_for<kRunLength>([&](int i) {
      if constexpr (kSame<decltype(array), decltype(nullptr)>) {
        values[i] = otherwise;
      } else {
        values[i] = widen(array[work.w(problem, 0).first_row + smaller(ThreadMap<C>::column() + i, work.n - 1)]);
      }
    });
    return values;
  }
};

template <class Functor>
__forceinline__ auto epilogue(auto row_scales, auto bias, auto inputs, auto outputs) {
  return Epilogue<Functor, decltype(row_scales), decltype(bias), decltype(inputs), decltype(outputs)>{row_scales, bias,
                                                                                                      inputs, outputs};
}

}  // namespace jbs::gfx950
