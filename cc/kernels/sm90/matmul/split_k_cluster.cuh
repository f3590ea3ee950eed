// Deterministic split-K. Several warpgroups, in one block or across a cluster, each hold a part of the
// same sums. Quad q belongs to part q % parts: the others send their values to its inbox, and it adds
// them in a fixed order. Values stay with the same thread index throughout, so the epilogue sees
// ordinary fragments.
//
// A block leaves only after its inbox is full, so no sender ever writes to a block that has gone.
#pragma once

#include "sm90/matmul/config.cuh"
#include "sm90/wgmma.cuh"

namespace jbs::sm90 {

template <Config C>
struct Reduction {
  using Sums = Accumulator<C.tokens>;
  static constexpr int kParts = C.parts(), kQuads = C.quads();
  // With fewer quads than parts, only some warpgroups own any.
  static constexpr int kOwners = ceil_div(smaller(kQuads, kParts), C.split_k);

  struct Inbox {
    float4 slots[C.channel_groups][kOwners][C.owned_quads()][C.group_tiles][kParts - 1][kWarpgroupThreads];
    Barrier filled[C.consumers()];

    void init() {
#pragma unroll
      for (int consumer = 0; consumer < C.consumers() && C.split_k > 1; ++consumer) filled[consumer].init(1);
    }
  };

  __forceinline__ static Totals<C> reduce(Inbox& inbox, const Sums (&sums)[C.group_tiles], int channel_group,
                                          int part) {
    const int k_group = part / C.split_k, owned = ceil_div(kQuads - part, kParts);
    auto& slots = inbox.slots[channel_group];
    Barrier* filled = &inbox.filled[channel_group * C.k_groups];

    if constexpr (C.split_k > 1) {
      if (warpgroup_thread() == 0) filled[k_group].arrive_expecting(owned * sizeof(slots[0][0]));
    }
    Totals<C> totals{};
    static_for<kQuads * C.group_tiles>([&](auto i) {
      const int quad = i / C.group_tiles, tile = i % C.group_tiles, owner = quad % kParts;
      const float4 own = sums[tile].quad(quad);
      float4* to = &slots[owner / C.split_k][quad / kParts][tile][part - (part > owner)][warpgroup_thread()];
      if (owner == part) {
        totals.quads[quad / kParts][tile] = own;
      } else if constexpr (C.split_k > 1) {
        send(to, own, filled[owner / C.split_k], owner % C.split_k);
      } else {
        *to = own;
      }
    });
    if constexpr (C.split_k > 1) {
      filled[k_group].wait_for_cluster(0);
    } else {
      sync_threads(1 + channel_group, C.k_groups * kWarpgroupThreads);
    }

    static_for<C.owned_quads() * C.group_tiles>([&](auto i) {
      const int quad = i / C.group_tiles, tile = i % C.group_tiles;
      if (quad >= kQuads / kParts && quad >= owned) return;
      float4& total = totals.quads[quad][tile];
#pragma unroll
      for (int sender = 0; sender < kParts - 1; ++sender) {
        const float4 other = slots[k_group][quad][tile][sender][warpgroup_thread()];
        total = {total.x + other.x, total.y + other.y, total.z + other.z, total.w + other.w};
      }
    });
    return totals;
  }
};

template <Config C>
  requires(C.parts() == 1)
struct Reduction<C> {
  struct Inbox {
    u64 unused[2];
    void init() {}
  };

  __forceinline__ static Totals<C> reduce(Inbox&, const Accumulator<C.tokens> (&sums)[C.group_tiles], int, int) {
    return Totals<C>::of_whole(sums);
  }
};

}  // namespace jbs::sm90
