// This file reduces split-K partials in a fixed order, for kernels that use no cluster for it.
//
// Within a CTA, each *team* (the warpgroups that take the same range of K) puts its partials in shared memory. Between
// CTAs, each writes its partial to a workspace in global memory, which a second kernel adds up. A value keeps its
// thread index within a warpgroup throughout, so the epilogue sees ordinary n8 fragments.
#pragma once

#include "common/epilogue/subtile.cuh"

namespace jbs::sm80 {

using namespace matmul;

inline float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// An `Inbox` is the shared memory through which the teams of a CTA add their partials.
template <Tiling C>
struct Inbox {
  float4 slots[C.warpgroups_k][C.warpgroups_n][C.fragments()][C.wg_n_tiles][kWarpgroupThreads];

  // Returns the sums of the fragments that this warpgroup owns. The whole CTA must call it.
  __forceinline__ Reduced<C> reduce(const Accumulator<C.block_m> (&acc)[C.wg_n_tiles], const Subtile<C>& subtile) {
    const auto slot = [&](int team, int n8, int tile) -> float4& {
      return slots[team][subtile.wg_n][n8][tile][warpgroup_thread()];
    };
    static_for<C.fragments() * C.wg_n_tiles>([&](int i) {
      slot(subtile.partial_index, i / C.wg_n_tiles, i % C.wg_n_tiles) =
          acc[i % C.wg_n_tiles].fragment(i / C.wg_n_tiles);
    });
    __syncthreads();
    Reduced<C> reduced;
    static_for<C.owned_fragments() * C.wg_n_tiles>([&](int i) {
      const int own = i / C.wg_n_tiles, tile = i % C.wg_n_tiles;
      const int n8 = subtile.owns(0, own) ? subtile.fragment(0, own) : 0;
      float4 total = slot(0, n8, tile);
      static_for<C.warpgroups_k - 1>([&](int team) { total = total + slot(team + 1, n8, tile); });
      reduced.fragments[own][tile] = total;
    });
    return reduced;
  }
};

// A `Partial` is one CTA's slot in the workspace. Fragments past the tile's last row are neither written nor read.
template <Tiling C>
struct Partial {
  float4 slots[C.fragments()][C.block_n_tiles()][kWarpgroupThreads];

  __forceinline__ void write(const Subtile<C>& subtile, const Reduced<C>& reduced) {
    for_each_slot(subtile, [&](int own, int tile, auto at) { at(*this) = reduced.fragments[own][tile]; });
  }

  // Returns the sum of `count` consecutive partials.
  __forceinline__ static Reduced<C> add(const Subtile<C>& subtile, const Partial* partials, int count) {
    Reduced<C> reduced{};
#pragma unroll(C.owned_fragments() * C.wg_n_tiles <= 4 ? 4 : 1)
    for (int split = 0; split < count; ++split) {
      for_each_slot(subtile, [&](int own, int tile, auto at) {
        reduced.fragments[own][tile] = reduced.fragments[own][tile] + at(partials[split]);
      });
    }
    return reduced;
  }

 private:
  __forceinline__ static void for_each_slot(const Subtile<C>& subtile, auto visit) {
    static_for<C.owned_fragments() * C.wg_n_tiles>([&](int i) {
      const int own = i / C.wg_n_tiles, tile = i % C.wg_n_tiles, n8 = subtile.fragment(0, own);
      if (!subtile.owns(0, own) || subtile.work.first_m + n8 * kFragmentM >= subtile.work.end_m) return;
      visit(own, tile, [&](auto& partial) -> auto& {
        return partial.slots[n8][subtile.wg_n * C.wg_n_tiles + tile][warpgroup_thread()];
      });
    });
  }
};

}  // namespace jbs::sm80
