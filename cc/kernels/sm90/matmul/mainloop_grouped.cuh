// Runs the narrowest mainloop that holds a ragged tile's tokens.
#pragma once

#include "common/matmul/tile_m_dispatch.cuh"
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
      if (Widest::needs_widest(loader, ring, problem, work, channel_group)) index = C.widths() - 1;
    }
    multiply_narrowed<C>(index, sums, [&](auto width, auto& narrow) __attribute__((always_inline)) {
      Loop<C.narrowed(width.value), Loader>::multiply(loader, ring, narrow, problem, work, channel_group, k_group);
    });
  }
};

}  // namespace jbs::sm90
