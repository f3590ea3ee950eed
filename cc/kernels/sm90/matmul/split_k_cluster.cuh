// `ClusterSplitK` reduces split-K partials in a fixed order through shared memory, with no workspace and no atomics.
//
// Several warpgroups, in one CTA or across a cluster, each hold a partial of the same results. The n8 fragment f is
// *owned* by the warpgroup whose `partial_index` is f % partials. The others send their values to the owner's *inbox*,
// and the owner waits for them and adds them. A value keeps its thread index within a warpgroup throughout, so the
// epilogue sees ordinary fragments.
//
// A CTA exits only after its inbox is full, so no sender ever writes to a CTA that has gone.
#pragma once

#include "sm90/matmul/config.cuh"
#include "sm90/wgmma.cuh"

namespace jbs::sm90 {

template <Config C>
struct ClusterSplitK {
  using Acc = Accumulator<C.block_m>;
  static constexpr int kPartials = C.partials(), kFragments = C.fragments();
  // With fewer fragments than partials, only some of a CTA's warpgroups own any.
  static constexpr int kOwners = ceil_div(smaller(kFragments, kPartials), C.split_k);

  struct Inbox {
    float4 slots[C.warpgroups_n][kOwners][C.owned_fragments()][C.wg_n_tiles][kPartials - 1][kWarpgroupThreads];
    Barrier filled[C.consumers()];

    void init() {
#pragma unroll
      for (int consumer = 0; consumer < C.consumers() && C.split_k > 1; ++consumer) filled[consumer].init(1);
    }
  };

  __forceinline__ static Reduced<C> reduce(Inbox& inbox, const Acc (&acc)[C.wg_n_tiles], int wg_n, int partial_index) {
    const int wg_k = partial_index / C.split_k, owned = ceil_div(kFragments - partial_index, kPartials);
    auto& slots = inbox.slots[wg_n];
    Barrier* filled = &inbox.filled[wg_n * C.warpgroups_k];

    // Send each fragment to its owner.
    if constexpr (C.split_k > 1) {
      if (warpgroup_thread() == 0) filled[wg_k].arrive_expecting(owned * sizeof(slots[0][0]));
    }
    Reduced<C> reduced{};
    static_for<kFragments * C.wg_n_tiles>([&](auto i) {
      const int n8 = i / C.wg_n_tiles, tile = i % C.wg_n_tiles, owner = n8 % kPartials;
      const float4 own = acc[tile].fragment(n8);
      float4* to =
          &slots[owner / C.split_k][n8 / kPartials][tile][partial_index - (partial_index > owner)][warpgroup_thread()];
      if (owner == partial_index) {
        reduced.fragments[n8 / kPartials][tile] = own;
      } else if constexpr (C.split_k > 1) {
        send(to, own, filled[owner / C.split_k], owner % C.split_k);
      } else {
        *to = own;
      }
    });

    // Wait for the fragments that this warpgroup owns.
    if constexpr (C.split_k > 1) {
      filled[wg_k].wait_for_cluster(0);
    } else {
      sync_threads(kSplitKBarriers + wg_n, C.warpgroups_k * kWarpgroupThreads);
    }

    // Add them to its own, in the order of their senders.
    static_for<C.owned_fragments() * C.wg_n_tiles>([&](auto i) {
      const int n8 = i / C.wg_n_tiles, tile = i % C.wg_n_tiles;
      if (n8 >= kFragments / kPartials && n8 >= owned) return;
      float4& total = reduced.fragments[n8][tile];
#pragma unroll
      for (int sender = 0; sender < kPartials - 1; ++sender) {
        const float4 other = slots[wg_k][n8][tile][sender][warpgroup_thread()];
        total = {total.x + other.x, total.y + other.y, total.z + other.z, total.w + other.w};
      }
    });
    return reduced;
  }
};

// This specialization serves kernels that do not split K.
template <Config C>
  requires(C.partials() == 1)
struct ClusterSplitK<C> {
  struct Inbox {
    u64 unused[2];
    void init() {}
  };

  __forceinline__ static Reduced<C> reduce(Inbox&, const Accumulator<C.block_m> (&acc)[C.wg_n_tiles], int, int) {
    return Reduced<C>::from_unsplit(acc);
  }
};

}  // namespace jbs::sm90
