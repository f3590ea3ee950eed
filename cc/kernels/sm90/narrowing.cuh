// A tile of a ragged product has anything from one token to all. This runs the narrowest mainloop that holds them.
#pragma once

#include "sm90/wgmma.cuh"

namespace jbs::sm90 {

template <Config C, template <Config, class> class Loop, class Loader>
class Narrowing {
  using Widest = Loop<C, Loader>;

 public:
  static constexpr float kSumScale = Widest::kSumScale;
  static constexpr bool kScalesRows = Widest::kScalesRows;

  __forceinline__ static void multiply(const Loader& loader, typename Loader::Ring::Consumer& ring,
                                       Accumulator<C.tokens> (&sums)[C.group_tiles], const Problem& problem,
                                       const Work& work, int channel_group, int k_group) {
    int index = C.width_index(work.end_token - work.token);
    if constexpr (requires { &Widest::needs_widest; }) {
      if (Widest::needs_widest(loader, problem, work, channel_group)) index = C.widths() - 1;
    }
    static_for<C.widths()>([&](auto candidate) __attribute__((always_inline)) {
      if (min(u32(index), C.widths() - 1u) != candidate) return;  // tells the compiler that one of them runs
      constexpr int kWidth = C.width(candidate.value);
      Accumulator<kWidth> narrow[C.group_tiles];
      Loop<C.narrowed(kWidth), Loader>::multiply(loader, ring, narrow, problem, work, channel_group, k_group);
      static_for<C.group_tiles>([&](int tile) {
        sums[tile] = {};
        static_for<kWidth / 2>([&](int i) { sums[tile].values[i] = narrow[tile].values[i]; });
      });
    });
  }
};

}  // namespace jbs::sm90
