// A `DirectEpilogue` takes the accumulators of mainloop_fp8_blockwise.cuh as the MMA leaves them, with M along its
// rows. The general epilogue needs them transposed first, which takes four times the traffic in shared memory while the
// tensor cores are idle.
//
// It serves an epilogue that has no operands, and one 16-bit result that a `TmaWriter` stores. A chunk is the 64 rows
// of one MMA. Of every 16 columns, a thread has a *run* of four adjacent ones, in two rows that are eight apart.
#pragma once

#include "common/epilogue/epilogue.cuh"
#include "sm90/matmul/tma_writer.cuh"

namespace jbs::sm90 {

template <Config C, class Mainloop, class Bias, class Functor, class Readers, class Writers>
struct DirectEpilogue : Epilogue<C, Mainloop, Bias, Functor, Readers, Writers> {
  static_assert(kSame<Readers, Tuple<>> && C.wg_n_tiles == 2 && C.chunk_m() == 64);

  // Loads the scales and biases of four columns in each lane, so that a warp holds all 128.
  __forceinline__ void open(const Subtile<C>& subtile) {
    const int first = subtile.work.n_tile * kTileN + subtile.first_n() + threadIdx.x % 32 * 4;
    static_for<2>([&](int pair) { this->scalings[pair] = this->scaling_at(subtile, first + 2 * pair); });
  }

  __forceinline__ void finish(auto&, const Subtile<C>& subtile, const Reduced<C>& reduced) {
    auto& writer = this->writers.first;

    // Fetch the scales and biases of this thread's eight runs from the lanes that hold them.
    ScaleAndBias<Mainloop, Bias> scalings[8][2];
    static_for<16>([&](int i) { scalings[i / 2][i % 2] = this->scalings[i % 2].of_lane(i / 2 * 4 + threadIdx.x % 4); });

    writer.begin(subtile);
    static_for<C.chunks()>([&](int chunk) {
      if (subtile.skips(chunk)) return;
      static_for<4>([&](int i) {
        const int tile = i / 2, second = i % 2, m = chunk * 64 + fragment_row() + 8 * second;

        // Finish four runs of one row.
        uint2 runs[4];
        static_for<4>([&](int run) {
          const float4 even = reduced.fragments[8 * chunk + 2 * run][tile],
                       odd = reduced.fragments[8 * chunk + 2 * run + 1][tile];
          const auto* scaling = scalings[4 * tile + run];
          runs[run] = {finished(subtile, second ? scaling[0](even.y, odd.y) : scaling[0](even.x, odd.x)),
                       finished(subtile, second ? scaling[1](even.w, odd.w) : scaling[1](even.z, odd.z))};
        });

        // Stage them for TMA. Odd rows take the runs in another order, to avoid bank conflicts with even rows.
        static_for<4>([&](int run) {
          const bool is_odd = fragment_row() % 2;
          const int pair = 8 * (run ^ 2 * is_odd) + threadIdx.x % 4 * 2;
          const uint2 words{is_odd ? runs[run ^ 2].x : runs[run].x, is_odd ? runs[run ^ 2].y : runs[run].y};
          store_vector(writer.tile(subtile, tile).at(m / kFragmentM, fragment_row() % kFragmentM, pair), words);
        });
      });
      writer.flush(subtile, chunk);
    });
  }

 private:
  static u32 finished(const Subtile<C>& subtile, Pair<float> scaled) {
    const auto results = narrow<typename decltype(Writers::first)::Element>(Functor::apply(scaled).first);
    return subtile.work.is_void ? 0 : __builtin_bit_cast(u32, results);
  }
};

}  // namespace jbs::sm90
