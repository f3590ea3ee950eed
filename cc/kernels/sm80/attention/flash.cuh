// This is the flash attention kernel for any GPU from Ampere on. It is assembled from a scheduler, a loader
// (loaders.cuh) and a mainloop for the operands' type (mainloop.cuh). A CTA takes one work tile.
//
// All warps both load and multiply, and shared memory has one tile of keys and one of values. The values arrive while
// the keys are multiplied, and the next keys while the values are. Each `__syncthreads` therefore says two things: the
// tile that was loading is complete, and the tile that was being read may be overwritten.
#pragma once

#include "sm80/attention/loaders.cuh"

namespace jbs::attention {

// `QueryRows` holds a thread's two query rows of one M tile, so that a lambda can return them.
template <class QueryRow>
struct QueryRows {
  QueryRow halves[2];

  const QueryRow& operator[](int half) const { return halves[half]; }
};

template <FlashConfig C, class Mainloop, class Loader, Features F, class Bias, bool kIsRecompute>
__forceinline__ void flash(const Scheduler<C, F, Bias, kIsRecompute>& scheduler, const Loader& loader, auto* out,
                           float* log_sum_exp) {
  using Shared = typename Mainloop::Shared;
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const auto& problem = scheduler.problem;

  if (!scheduler.start()) return;
  const WorkTile work = scheduler.template work<Mainloop::kAlignsTiles>(blockIdx.x);
  if (scheduler.skips(work)) return;
  const auto query = [&](int m_tile) { return work.first_query + C.first_query(m_tile) + int(lane()) / 4; };
  const auto rows = [&](int m_tile) {
    const auto row = [&](int half) { return problem.query_row(work.sequence, query(m_tile) + 8 * half, work.head); };
    return QueryRows<decltype(row(0))>{row(0), row(1)};
  };

  // Prologue: load the queries and the last tile of keys.
  typename Loader::template TileIterator<Problem<F, Bias>, Shared> iterator(loader, problem, work, shared);
  iterator.start_keys(work.last_tile);
  iterator.finish_keys();
  wait_for_copies();
  __syncthreads();

  Mainloop mainloop(shared);
#pragma unroll 1
  for (int tiles_left = work.tiles, key = work.last_tile; tiles_left > 0; --tiles_left, key -= C.keys) {
    // Compute the probabilities while the values load.
    iterator.start_values(key);
    mainloop.multiply_keys(rows, key);
    iterator.finish_values();
    __syncthreads();

    // Add the values while the next keys load. Loading keys after the final tile too spares a branch.
    iterator.start_keys(key - C.keys);
    mainloop.multiply_values();
    iterator.finish_keys();
    __syncthreads();
  }

  // Epilogue: normalise and store.
  static_for<C.m_tiles>([&](auto m_tile) __attribute__((always_inline)) {
    scheduler.write(work, query(m_tile), mainloop.softmaxes[m_tile], out, log_sum_exp);
  });
}

}  // namespace jbs::attention
