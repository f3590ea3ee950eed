// Flash attention on any GPU from Ampere on, assembled from a scheduler, a loader, and the products for a type of
// operand.
//
// All warps both load and multiply, and there is one tile each of keys and values. The values arrive while the keys
// are multiplied, and the next keys while the values are.
#pragma once

#include "sm80/attention/loaders.cuh"

namespace jbs::attention {

template <class Line>
struct Lines {
  Line halves[2];

  const Line& operator[](int half) const { return halves[half]; }
};

template <Flash C, class Products, class Loader, Features F, class Bias, bool kRedoes>
__forceinline__ void flash(const Scheduler<C, F, Bias, kRedoes>& scheduler, const Loader& loader, auto* out,
                           float* log_sum_exp) {
  using Shared = typename Products::Shared;
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const auto& problem = scheduler.problem;

  const Work work = scheduler.template work<Products::kAlignsTiles>(blockIdx.x);
  if (scheduler.skips(work)) return;
  const auto query = [&](int slab) { return work.first_query + C.first_query(slab) + int(lane()) / 4; };
  const auto lines = [&](int slab) {
    const auto line = [&](int half) { return problem.line(work.sequence, query(slab) + 8 * half, work.head); };
    return Lines<decltype(line(0))>{line(0), line(1)};
  };

  typename Loader::template Feed<Problem<F, Bias>, Shared> feed(loader, problem, work, shared);
  feed.start_keys(work.last_tile);
  feed.finish_keys();
  wait_for_copies();
  __syncthreads();

  Products products(shared);
#pragma unroll 1
  for (int left = work.tiles, key = work.last_tile; left > 0; --left, key -= C.keys) {
    feed.start_values(key);
    products.multiply_keys(lines, key);
    feed.finish_values();
    __syncthreads();
    feed.start_keys(key - C.keys);  // after the last tile too, which spares a branch
    products.multiply_values();
    feed.finish_keys();
    __syncthreads();
  }
  static_for<C.slabs>([&](auto slab) __attribute__((always_inline)) {
    scheduler.write(work, query(slab), products.softmaxes[slab], out, log_sum_exp);
  });
}

}  // namespace jbs::attention
