// What becomes of a tile's sums. A thread takes runs of neighbouring channels, as in common/epilogue/standalone.cuh.
#pragma once

#include "common/epilogue/standalone.cuh"
#include "gfx950/matmul/scheduler.cuh"

namespace jbs::gfx950 {

using Run = Vector<float, kRunChannels>;

// A thread's runs are all in one column of the tile.
template <Tiling C>
struct Runs {
  static constexpr int kInRow = C.channels / kRunChannels, kRowsAtOnce = C.threads() / kInRow;
  static_assert(C.threads() % kInRow == 0 && C.tokens % kRowsAtOnce == 0);

  static int column() { return threadIdx.x % kInRow * kRunChannels; }

  // `visit(row, site)`. Lanes outside the product come along, since a quantized output needs whole waves.
  __forceinline__ static void for_each(const Work& work, auto visit) {
#pragma nounroll
    for (int first = 0; first < work.tokens; first += kRowsAtOnce) {
      const int row = first + threadIdx.x / kInRow;
      const int room = row < work.tokens ? work.channels - column() : Site::kOutside;
      visit(row, Site{work.batch, work.first_token + row, work.first_channel + column(), room});
    }
  }
};

// Float32 sums for each split of K, as [splits * batch * tokens, channels in whole runs].
template <class Float>
struct Workspace {
  Float* sums;

  Float* at(const Product& p, int split, Site site) const {
    const u64 row = (u64(split) * p.batch + site.batch) * p.tokens + site.token;
    return sums + row * round_up(p.channels, kRunChannels) + site.channel;
  }

  template <Tiling C>
  __forceinline__ void finish(const Product& p, const Work& work, auto sums_at) const {
    Runs<C>::for_each(work, [&](int row, Site site) {
      if (site.room > 0) store_vector(at(p, work.split, site), sums_at(row, site));
    });
  }

  // In a fixed order.
  __forceinline__ Run total(const Product& p, Site site) const {
    Run total{};
    for (int split = 0; split < p.splits && site.room > 0; ++split) {
      const Run part = load_vector<Run>(at(p, split, site));
      static_for<kRunChannels>([&](int i) { total[i] += part[i]; });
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
  __forceinline__ void finish(const Product& p, const Work& work, auto sums_at) const {
    const Run scales = of_channels<C>(row_scales, 1.f, p, work), offsets = of_channels<C>(bias, -0.f, p, work);
    const auto writers = outputs.apply(
        [&]<class... Output>(const Output&... each) { return Tuple<Voidable<Output>...>{{each, work.is_void}...}; });
    Runs<C>::for_each(work, [&](int row, Site site) {
      Held product{sums_at(row, site)};
      static_for<kRunChannels>([&](int i) { product.run[i] = fmaf(product.run[i], scales[i], offsets[i]); });
      apply_to_run<Functor>(site, product, inputs, writers);
    });
  }

 private:
  struct Held {
    Run run;

    template <int>
    Run load(Site) const {
      return run;
    }
  };

  template <class Output>
  struct Voidable {
    Output output;
    bool is_void;

    __forceinline__ void store(Site site, auto results) const {
      if (is_void) results = {};
      output.store(site, results);
    }
  };

  template <Tiling C>
  __forceinline__ static Run of_channels(auto array, float otherwise, const Product& p, const Work& work) {
    Run run;
    static_for<kRunChannels>([&](int i) {
      if constexpr (kSame<decltype(array), decltype(nullptr)>) {
        run[i] = otherwise;
      } else {
        run[i] = widen(array[work.w(p, 0).first_row + smaller(Runs<C>::column() + i, work.channels - 1)]);
      }
    });
    return run;
  }
};

template <class Functor>
__forceinline__ auto epilogue(auto row_scales, auto bias, auto inputs, auto outputs) {
  return Epilogue<Functor, decltype(row_scales), decltype(bias), decltype(inputs), decltype(outputs)>{row_scales, bias,
                                                                                                      inputs, outputs};
}

}  // namespace jbs::gfx950
