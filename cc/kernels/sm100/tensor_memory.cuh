// A block's share of tensor memory: the accumulators, then each stage's scales of weights, then those of tokens.
//
// An address has the lane in its upper half and the column in its lower.
#pragma once

#include "sm100/descriptors.cuh"

namespace jbs::sm100 {

// A lane for each channel, and a column for each token.
struct AccumulatorTile {
  u32 address;

  // This thread's share of the slice from `m`, for the warpgroup that finishes this `partial_index` of it.
  __forceinline__ Reduced<kEpilogueTile> read(int m, int partial_index) const {
    const u32 first_lane = warp_index() % 4 * 32;
    Vector<float, 4> cells[kEpilogueTile.owned_fragments()][kEpilogueTile.wg_n_tiles];
    for_each_fragment([&](int own, int tile) {
      const u32 column = m + (partial_index + own * kEpilogueTile.partials()) * kFragmentM;
      cells[own][tile] = load_16_lanes_by_8(address + (first_lane + 16 * tile << 16) + column);
    });
    wait_for_loads();
    Reduced<kEpilogueTile> reduced;
    for_each_fragment([&](int own, int tile) { reduced.fragments[own][tile] = as_adjacent_n(cells[own][tile]); });
    return reduced;
  }

 private:
  __forceinline__ static void for_each_fragment(auto visit) {
    static_for<kEpilogueTile.owned_fragments() * kEpilogueTile.wg_n_tiles>(
        [&](int i) { visit(i / kEpilogueTile.wg_n_tiles, i % kEpilogueTile.wg_n_tiles); });
  }

  // A thread has lanes eight apart, and an epilogue wants neighbours. So two threads trade, for the channels that
  // `Subtile::own_n` gives them.
  static float4 as_adjacent_n(Vector<float, 4> cells) {
    const bool is_odd = threadIdx.x & 4;
    const float first = __shfl_xor_sync(~0u, is_odd ? cells[0] : cells[2], 4);
    const float second = __shfl_xor_sync(~0u, is_odd ? cells[1] : cells[3], 4);
    return is_odd ? float4{first, cells[2], second, cells[3]} : float4{cells[0], first, cells[1], second};
  }
};

// One stage's, of one operand.
template <Config C, Side kSide>
struct ScaleColumns {
  static constexpr int kCount = C.scale_tiles(kSide) * ScaleTile::kColumns;

  u32 address;

  void fill(const ScaleTile (&tiles)[C.scale_tiles(kSide)]) const {
    static_for<C.scale_tiles(kSide)>([&](int tile) {
      const u64 from = matrix_descriptor<sizeof(tiles->words[0])>(shared_address(tiles), tile * sizeof(ScaleTile));
      TensorCore<C.blocks()>::copy_to_each_quarter(address + tile * ScaleTile::kColumns, from);
    });
  }

  // Where an MMA finds all its rows' scales for this block of K.
  u32 of_block(int block) const {
    return address + block / ScaleTile::kBlocks * C.row_tiles(kSide) * ScaleTile::kColumns;
  }
};

// Nothing orders a copy after the MMAs before it, so each stage of the ring has scale columns of its own.
template <Config C>
class TensorMemory {
  using Core = TensorCore<C.blocks()>;
  using WeightScales = ScaleColumns<C, Side::kWeights>;
  using XScales = ScaleColumns<C, Side::kActivations>;

  static constexpr int kFirstWeightScale = C.accumulators * C.block_m;
  static constexpr int kFirstXScale = kFirstWeightScale + C.stages * WeightScales::kCount;

 public:
  static constexpr int kColumns = kFirstXScale + C.stages * XScales::kCount;
  static_assert(kColumns <= 512, "the accumulators and scales need more than tensor memory's 512 columns");

  // By one warp of each block, once both have started.
  static void allocate(u32& address_in_shared) {
    Core::allocate(address_in_shared, kAllocated);
    Core::stop_allocating();
  }
  // By the same warps, once neither block uses any of it.
  void deallocate() const { Core::deallocate(address_, kAllocated); }

  explicit TensorMemory(u32 address) : address_(address) {}

  AccumulatorTile accumulator(int index) const { return {address_ + index * C.block_m}; }
  WeightScales weight_scales(int stage) const { return {address_ + kFirstWeightScale + stage * WeightScales::kCount}; }
  XScales x_scales(int stage) const { return {address_ + kFirstXScale + stage * XScales::kCount}; }

 private:
  static constexpr int kAllocated = kColumns <= 128 ? 128 : kColumns <= 256 ? 256 : 512;  // a power of two

  u32 address_;
};

}  // namespace jbs::sm100
