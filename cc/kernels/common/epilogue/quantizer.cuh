// This file quantizes an epilogue's result by its format's default rule. A few adjacent lanes share each scale block.
#pragma once

#include "common/epilogue/operands.cuh"
#include "common/format/blocks.cuh"

namespace jbs {

struct NoTensorScale {
  template <int>
  Vector<float, 1> load(Site) const {
    return {1.f};
  }
};

// A `QuantizedOutput` is a result in the packed layout. `Blocks` is the view of its scales, one element of which spans
// a block's columns.
template <Encoding E, int kBlock_, class Scale, Rule kRule, class Blocks, class TensorScale>
struct QuantizedOutput {
  static constexpr int kBlock = kBlock_, kSpan = Blocks::kSpan / kBlock;

  u8* data;
  StoredScale<Scale>* scales;
  Blocks blocks;
  TensorScale tensor_scale;

  // Quantizes and stores a run of results. The whole warp must call it, with each block in adjacent lanes.
  template <int kCount>
  void store(Site site, Vector<float, kCount> results) const {
    static_for<kCount>([&](int i) {
      if (i * kSpan >= site.room) results[i] = 0;
    });
    // A lane past the edge still takes part in its row's last block, and so needs the row's tensor scale.
    Site row = site;
    if (row.room != Site::kOutside) row.room = Site::kNoEdge;
    const float amax = max_of_lanes<kBlock / kCount>(largest_magnitude(results));
    const auto scale = choose_scale(Scale{}, E, kRule, amax, results, tensor_scale.template load<1>(row)[0]);
    const auto codes = encode_run(E, scale, results, ToNearest{});

    // A short last block is written whole.
    const int into_block = u32(site.n) % Blocks::kSpan;
    if (site.room + into_block <= 0) return;
    const u64 block = blocks.offset(site);
    store_codes<E.bits>(data + block * (kBlock * E.bits / 8) + into_block / kSpan * E.bits / 8, codes, scale.is_finite);
    if (into_block == 0) scales[block] = scale.stored;
  }
};

}  // namespace jbs
