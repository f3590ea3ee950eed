// A *prologue* computes a matmul's activations from other arrays, a row at a time: element-wise work, and reductions
// along K. jax_blockscale/backends/gpu/prologue.py writes it as a function of a `RowTeam`.
#pragma once

#include "common/epilogue/operations.cuh"
#include "common/ptx/pdl.cuh"
#include "common/ptx/warpgroup.cuh"

namespace jbs {

// A `RowTeam` is `kThreads` threads that hold one row in registers, in `kRuns` runs of eight each. A CTA's first
// `kTeams` times `kThreads` threads must all make each call together.
template <int kThreads, int kRuns, int kTeams = 1>
struct RowTeam {
  static constexpr int kRun = 8, kWarps = kThreads / 32;
  template <class T>
  using Row = Vector<T, kRun * kRuns>;

  u64 row;
  int length;   // K, which is a multiple of `kRun`
  bool stores;  // whether this team writes the values that other operations read

  static int column(int run) { return (run * kThreads + threadIdx.x % kThreads) * kRun; }

  // Returns `element(i)` for each of this thread's values.
  template <class T>
  __forceinline__ static Row<T> map(auto element) {
    Row<T> own;
    static_for<kRun * kRuns>([&](int i) { own[i] = element(i); });
    return own;
  }

  void prefetch(const auto* values) const {
    static_for<kRuns>([&](int run) { prefetch_to_l2(values + min(column(run), length - 1)); });
  }

  // Loads one row of an array, with zeros past its end.
  template <class T>
  __forceinline__ Row<Wide<T>> load(const T* values, u64 index) const {
    Vector<Vector<T, kRun>, kRuns> runs{};
    static_for<kRuns>([&](int run) {
      if (column(run) < length) runs[run] = load_vector<Vector<T, kRun>>(values + index * length + column(run));
    });
    return widen(__builtin_bit_cast(Row<T>, runs));
  }

  template <class T>
  __forceinline__ void store(T* values, const Row<Wide<T>>& own) const {
    static_for<kRuns>([&](int run) {
      if (stores && column(run) < length)
        store_vector(values + row * length + column(run), narrow<T>(run_of(own, run)));
    });
  }

  template <class T>
  __forceinline__ static Vector<T, kRun> run_of(const Row<T>& own, int run) {
    return __builtin_bit_cast(Vector<Vector<T, kRun>, kRuns>, own)[run];
  }

  // Combines a row's values in a fixed order, and gives every thread the same bits. `combine` must be commutative. Each
  // reduction of a prologue has a `combine` of its own type, and so its own shared memory.
  __forceinline__ float reduce(const Row<float>& own, float identity, auto combine) const {
    __shared__ float by_warp[kTeams][kWarps];
    float total = identity;
    static_for<kRuns>([&](int run) {
      Vector<float, kRun> values = run_of(own, run);
      static_for<kRun - 1>([&](int i) { values[i + 1] = combine(values[i], values[i + 1]); });
      if (column(run) < length) total = combine(total, values[kRun - 1]);
    });
    static_for<5>([&](int level) { total = combine(total, __shfl_xor_sync(~0u, total, 1 << level)); });

    float* partials = by_warp[threadIdx.x / kThreads];
    if (threadIdx.x % 32 == 0) partials[threadIdx.x % kThreads / 32] = total;
    sync_threads(kPrologueBarrier, kTeams * kThreads);
    total = partials[0];
    static_for<kWarps - 1>([&](int warp) { total = combine(total, partials[warp + 1]); });
    return total;
  }
};

}  // namespace jbs
