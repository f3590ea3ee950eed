// This file holds what the dgrad mainloops share. Each has loops for regular matrices and loops for irregular ones,
// whose decoders common/format/decode_transposed.cuh defines.
#pragma once

#include "common/matmul/dgrad_rows.cuh"
#include "common/matmul/tile_m_dispatch.cuh"

namespace jbs::matmul {

// Returns a tiling with few `tile_m`, so that a ragged kernel's irregular loops compile quickly. One is enough for MX
// formats, whose matrices are irregular only if they are huge or not finite.
constexpr Tiling irregular_tiling(Tiling tiling, bool is_mx) {
  tiling.m_granularity = tiling.is_ragged() && !is_mx ? round_up(tiling.block_m / 3, tiling.m_granularity) : 0;
  return tiling;
}

// Calls `multiply(decoder, tile_acc)` with the decoder of the output tile's matrix, as `dispatch_tile_m` does. The
// whole warp must call it.
template <Tiling C, class Regular>
__forceinline__ void dispatch_dgrad(const DgradRows& rows, const Work& work,
                                    Accumulator<C.block_m> (&acc)[C.wg_n_tiles], auto multiply) {
  constexpr Tiling kIrregular = irregular_tiling(C, Regular::kIsMx);
  const int count = work.end_m - work.first_m;
  if (!kSame<Regular, typename Regular::Irregular> && rows.is_irregular[work.matrix]) {
    dispatch_tile_m<kIrregular>(tile_m_index_for<kIrregular>(count), acc,
                                [&](auto, auto& tile_acc) __attribute__((always_inline)) {
                                  multiply(typename Regular::Irregular(), tile_acc);
                                });
  } else {
    dispatch_tile_m<C>(tile_m_index_for<C>(count), acc,
                       [&](auto, auto& tile_acc) __attribute__((always_inline)) { multiply(Regular(), tile_acc); });
  }
}

// A `MantissaScaling` applies the mantissas that a regular matrix's decoder leaves out, with no second accumulator. It
// keeps the sum so far divided by the current tile's mantissa, and so rescales it wherever that changes along K.
// Mantissas are from one to two, so no ratio takes the sum out of range.
class MantissaScaling {
 public:
  bool changes_to(float mantissa) const { return mantissa != mantissa_; }

  // Readies `acc` for a tile that has this `mantissa`. Changing to one gives the true sum.
  template <int kTileM>
  __forceinline__ void change_to(float mantissa, Accumulator<kTileM>& acc) {
    const float ratio = fast_divide(mantissa_, mantissa);
    static_for<kTileM / 2>([&](int i) { acc.values[i] *= ratio; });
    mantissa_ = mantissa;
  }

 private:
  float mantissa_ = 1.f;
};

}  // namespace jbs::matmul
