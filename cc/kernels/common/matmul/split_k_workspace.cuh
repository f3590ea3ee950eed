// Deterministic split-K: between the teams of a block through shared memory, and between blocks through a workspace
// that a second kernel reads. Values stay with the same thread index throughout.
#pragma once

#include "common/epilogue/subtile.cuh"

namespace jbs::sm80 {

using namespace matmul;

inline float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

template <Tiling C>
struct Inbox {
  float4 slots[C.k_groups][C.channel_groups][C.quads()][C.group_tiles][kWarpgroupThreads];

  // The whole block must call it.
  __forceinline__ Totals<C> reduce(const Accumulator<C.tokens> (&sums)[C.group_tiles], const Patch<C>& patch) {
    const auto slot = [&](int team, int quad, int tile) -> float4& {
      return slots[team][patch.channel_group][quad][tile][warpgroup_thread()];
    };
    static_for<C.quads() * C.group_tiles>([&](int i) {
      slot(patch.part, i / C.group_tiles, i % C.group_tiles) = sums[i % C.group_tiles].quad(i / C.group_tiles);
    });
    __syncthreads();
    Totals<C> totals;
    static_for<C.owned_quads() * C.group_tiles>([&](int i) {
      const int own = i / C.group_tiles, tile = i % C.group_tiles;
      const int quad = patch.owns(0, own) ? patch.quad(0, own) : 0;
      float4 total = slot(0, quad, tile);
      static_for<C.k_groups - 1>([&](int team) { total = total + slot(team + 1, quad, tile); });
      totals.quads[own][tile] = total;
    });
    return totals;
  }
};

// The totals of one block. It holds only the quads that have tokens.
template <Tiling C>
struct Partial {
  float4 slots[C.quads()][C.channel_tiles()][kWarpgroupThreads];

  __forceinline__ void write(const Patch<C>& patch, const Totals<C>& totals) {
    for_each_slot(patch, [&](int own, int tile, auto at) { at(*this) = totals.quads[own][tile]; });
  }

  __forceinline__ static Totals<C> add(const Patch<C>& patch, const Partial* partials, int count) {
    Totals<C> totals{};
#pragma unroll(C.owned_quads() * C.group_tiles <= 4 ? 4 : 1)
    for (int split = 0; split < count; ++split) {
      for_each_slot(patch, [&](int own, int tile, auto at) {
        totals.quads[own][tile] = totals.quads[own][tile] + at(partials[split]);
      });
    }
    return totals;
  }

 private:
  __forceinline__ static void for_each_slot(const Patch<C>& patch, auto visit) {
    static_for<C.owned_quads() * C.group_tiles>([&](int i) {
      const int own = i / C.group_tiles, tile = i % C.group_tiles, quad = patch.quad(0, own);
      if (!patch.owns(0, own) || patch.work.token + quad * kQuadTokens >= patch.work.end_token) return;
      visit(own, tile, [&](auto& partial) -> auto& {
        return partial.slots[quad][patch.channel_group * C.group_tiles + tile][warpgroup_thread()];
      });
    });
  }
};

}  // namespace jbs::sm80
