// These types condition keys or queries as a kernel reads them. jax_blockscale/ops/kv_cache/conditioning.py defines the
// result: each channel is scaled by its gain, and then a row is multiplied by an orthogonal Hadamard matrix.
#pragma once

#include "common/ptx/pdl.cuh"
#include "common/util/vector.cuh"

namespace jbs {

struct NoRotation {
  static void prefetch(u32, int) {}
  template <int>
  static int load(u32, int) {
    return 0;
  }
  template <class T>
  static auto apply(const auto& run, int, int) {
    return run;
  }
};

// A `Rotation` takes rows of `kSize` channels, a power of two. With `kDivides` it divides by the gains, as keys need.
template <int kSize, bool kDivides>
struct Rotation {
  const float* gains;  // [rows, kSize]

  void prefetch(u32 row, int first_channel) const { prefetch_to_l2(at(row, first_channel)); }

  template <int kRun>
  Vector<float, kRun> load(u32 row, int first_channel) const {
    return load_vector<Vector<float, kRun>>(at(row, first_channel));
  }

  // Returns a lane's run of a row, rounded to T, given the gains that `load` returned. Neighbouring lanes hold the row
  // in order, and the whole warp must call this.
  template <class T, int kRun>
  __forceinline__ static Vector<float, kRun> apply(Vector<float, kRun> run, Vector<float, kRun> gain,
                                                   int first_channel) {
    static_for<kRun>(
        [&](int i) { run[i] = (kDivides ? fast_divide(run[i], gain[i]) : run[i] * gain[i]) * inverse_root(kSize); });
    static_for<levels(kSize)>([&](auto level) {
      constexpr int kDistance = 1 << level;
      const Vector<float, kRun> before = run;
      static_for<kRun>([&](int i) {
        const float other =
            kDistance < kRun ? before[(i ^ kDistance) % kRun] : __shfl_xor_sync(~0u, before[i], kDistance / kRun);
        run[i] = (kDistance < kRun ? i : first_channel) & kDistance ? other - before[i] : other + before[i];
      });
    });
    static_for<kRun>([&](int i) { run[i] = round_to<T>(run[i]); });
    return run;
  }

 private:
  const float* at(u32 row, int channel) const { return gains + u64(row) * kSize + channel % kSize; }
  static constexpr int levels(int size) { return size == 1 ? 0 : 1 + levels(size / 2); }
  static constexpr float inverse_root(int size) {
    return size == 1 ? 1 : size == 2 ? 0.70710678f : inverse_root(size / 4) / 2;
  }
};

}  // namespace jbs
