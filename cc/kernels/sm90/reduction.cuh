// Deterministic split-K. Several warpgroups, in one block or across a cluster, each hold a part of the
// same sums. Quad q belongs to part q % parts: the others send their values to its inbox, and it adds
// them in a fixed order. Values stay with the same thread index throughout, so the epilogue and the
// writer see ordinary fragments.
//
// A block leaves only after its inbox is full, so no sender ever writes to a block that has gone.
#pragma once

#include "sm90/config.cuh"
#include "sm90/wgmma.cuh"

namespace jbs::sm90 {

template <Config C>
struct Reduction {
  using Sums = Accumulator<C.tokens>;
  static constexpr int kParts = C.parts();
  static constexpr int kQuads = C.group_tiles * Sums::kQuads;
  // With fewer quads than parts, only some warpgroups own any.
  static constexpr int kOwners = ceil_div(kQuads < kParts ? kQuads : kParts, C.split_k);

  struct Inbox {
    float4 slots[C.channel_groups][kOwners][ceil_div(kQuads, kParts)][kParts - 1][kWarpgroupThreads];
    Barrier filled[C.consumers()];

    void init() {
#pragma unroll
      for (int consumer = 0; consumer < C.consumers() && C.split_k > 1; ++consumer) filled[consumer].init(1);
    }
  };

  // Calls `finish(tile, quad, total)` for each quad that this warpgroup owns.
  __forceinline__ static void reduce(Inbox& inbox, const Sums (&sums)[C.group_tiles], int channel_group, int k_group,
                                     int split_rank, auto finish) {
    const int part = k_group * C.split_k + split_rank;
    const auto own = [&](int quad) { return sums[quad / Sums::kQuads].quad(quad % Sums::kQuads); };
    const auto slot = [&](int quad, int sender) {
      return &inbox.slots[channel_group][quad % kParts / C.split_k][quad / kParts][sender][warpgroup_thread()];
    };
    Barrier* filled = &inbox.filled[channel_group * C.k_groups];

    if constexpr (C.split_k > 1) {
      const int owned = ceil_div(kQuads - part, kParts);
      if (warpgroup_thread() == 0) filled[k_group].arrive_expecting(owned * sizeof(inbox.slots[0][0][0]));
    }
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const int owner = quad % kParts;
      if (owner == part) continue;
      float4* to = slot(quad, part - (part > owner));
      if constexpr (C.split_k > 1) {
        send(to, own(quad), filled[owner / C.split_k], owner % C.split_k);
      } else {
        *to = own(quad);
      }
    }
    if constexpr (C.split_k > 1) {
      filled[k_group].wait_for_cluster(0);
    } else {
      sync_threads(1 + channel_group, C.k_groups * kWarpgroupThreads);
    }

#pragma unroll
    for (int owner = 0; owner < kParts; ++owner) {
      if (owner != part) continue;
#pragma unroll
      for (int quad = owner; quad < kQuads; quad += kParts) {
        float4 total = own(quad);
#pragma unroll
        for (int sender = 0; sender < kParts - 1; ++sender) {
          const float4 other = *slot(quad, sender);
          total = {total.x + other.x, total.y + other.y, total.z + other.z, total.w + other.w};
        }
        finish(quad / Sums::kQuads, quad % Sums::kQuads, total);
      }
    }
  }
};

// Nothing is split: the warpgroup owns all of its sums.
template <Config C>
  requires(C.parts() == 1)
struct Reduction<C> {
  using Sums = Accumulator<C.tokens>;

  struct Inbox {
    u64 unused[2];
    void init() {}
  };

  __forceinline__ static void reduce(Inbox&, const Sums (&sums)[C.group_tiles], int, int, int, auto finish) {
#pragma unroll
    for (int tile = 0; tile < C.group_tiles; ++tile) {
#pragma unroll
      for (int quad = 0; quad < Sums::kQuads; ++quad) finish(tile, quad, sums[tile].quad(quad));
    }
  }
};

}  // namespace jbs::sm90
