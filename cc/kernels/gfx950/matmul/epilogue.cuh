// This header holds the two destinations of a tile's accumulators: the fused `Epilogue`, and the `Workspace` for
// split-K partials. Each has a method `finish`, which reads the accumulators through `accumulators_at(row, site)`.
//
// As in common/epilogue/standalone.cuh, a thread takes a run at a time: `kRunLength` consecutive columns of one row.
#pragma once

#include "common/epilogue/standalone.cuh"
#include "gfx950/matmul/scheduler.cuh"

namespace jbs::gfx950 {

using OutputVector = Vector<float, kRunLength>;

// A `ThreadMap` assigns a tile's runs to the block's threads. All of a thread's runs start at the same column.
template <Tiling C>
struct ThreadMap {
  static constexpr int kRowThreads = C.block_n / kRunLength, kRowsAtOnce = C.threads() / kRowThreads;
  static_assert(C.threads() % kRowThreads == 0 && C.block_m % kRowsAtOnce == 0);

  static int column() { return threadIdx.x % kRowThreads * kRunLength; }

  // Calls `visit(row, site)` for each of the thread's runs. Lanes outside the output make the call too, because a
  // quantized output needs whole waves.
  __forceinline__ static void for_each(const Work& work, auto visit) {
#pragma nounroll
    for (int first = 0; first < work.m; first += kRowsAtOnce) {
      const int row = first + threadIdx.x / kRowThreads;
      const int room = row < work.m ? work.n - column() : Site::kOutside;
      visit(row, Site{work.batch, work.first_m + row, work.first_n + column(), room});
    }
  }
};

// A `Workspace` holds the float32 split-K partials, as [splits * batch * M, N rounded up to whole runs].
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

  // Returns the sum of a run's partials. They are added in a fixed order, so the result is deterministic.
  __forceinline__ OutputVector total(const ProblemShape& problem, Site site) const {
    OutputVector total{};
    for (int split = 0; split < problem.splits && site.room > 0; ++split) {
      const OutputVector partial = load_vector<OutputVector>(at(problem, split, site));
      static_for<kRunLength>([&](int i) { total[i] += partial[i]; });
    }
    return total;
  }
};

// An `Epilogue` applies the weight's row scales and the bias, runs `Functor`, and stores its results. `row_scales` and
// `bias` are each [matrices, N], or nullptr.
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
  // A `RegisterReader` presents a run that is already in registers as the epilogue's input.
  struct RegisterReader {
    OutputVector values;

    template <int>
    OutputVector load(Site) const {
      return values;
    }
  };

  // A `ZeroingWriter` stores zeros in place of the results if `is_zero` is set.
  template <class Output>
  struct ZeroingWriter {
    Output output;
    bool is_zero;

    __forceinline__ void store(Site site, auto results) const {
      if (is_zero) results = {};
      output.store(site, results);
    }
  };

  // Returns the entries of `array` for the thread's columns, or `otherwise` for each if `array` is nullptr.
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
