// This file lays out a CTA's tensor memory, which is 128 lanes by up to 512 columns of 32-bit cells.
//
// The columns hold the accumulator tiles, then each stage's weight scales, and then each stage's scales of x. An
// address has the lane in its upper 16 bits and the column in its lower 16.
#pragma once

#include "sm100/descriptors.cuh"

namespace jbs::sm100 {

// An `AccumulatorTile` is an output tile's accumulators in tensor memory: a lane for each n, and a column for each m.
struct AccumulatorTile {
  u32 address;

  // Returns this thread's fragments of the epilogue subtile that starts at row `m`. `partial_index` says which of the
  // two epilogue warpgroups the thread is in.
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

  // Returns `cells` as the epilogue takes them. A thread loads lanes that are eight apart, but the epilogue needs two
  // adjacent n. So pairs of threads trade values, and each ends with the n that `Subtile::own_n` gives it.
  static float4 as_adjacent_n(Vector<float, 4> cells) {
    const bool is_odd = threadIdx.x & 4;
    const float first = __shfl_xor_sync(~0u, is_odd ? cells[0] : cells[2], 4);
    const float second = __shfl_xor_sync(~0u, is_odd ? cells[1] : cells[3], 4);
    return is_odd ? float4{first, cells[2], second, cells[3]} : float4{cells[0], first, cells[1], second};
  }
};

// `ScaleColumns` are the columns that hold one operand's scales for one pipeline stage.
template <Config C, Side kSide>
struct ScaleColumns {
  static constexpr int kCount = C.scale_tiles(kSide) * ScaleTile::kColumns;

  u32 address;

  // Starts the copies of a stage's scale tiles from shared memory to these columns.
  void fill(const ScaleTile (&tiles)[C.scale_tiles(kSide)]) const {
    static_for<C.scale_tiles(kSide)>([&](int tile) {
      const u64 from = matrix_descriptor<sizeof(tiles->words[0])>(shared_address(tiles), tile * sizeof(ScaleTile));
      TensorCore<C.blocks()>::copy_to_each_quarter(address + tile * ScaleTile::kColumns, from);
    });
  }

  // Returns the address at which an MMA finds all of its rows' scales for one scale block of the stage.
  u32 of_block(int block) const {
    return address + block / ScaleTile::kBlocks * C.row_tiles(kSide) * ScaleTile::kColumns;
  }
};

// A `TensorMemory` is a CTA's allocation. Each pipeline stage has scale columns of its own, because nothing orders a
// copy after the MMAs that were issued before it.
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

  // One warp of each CTA calls this, once both CTAs of a pair have started.
  static void allocate(u32& address_in_shared) {
    Core::allocate(address_in_shared, kAllocated);
    Core::stop_allocating();
  }
  // The same warps call this, once neither CTA uses any of the memory.
  void deallocate() const { Core::deallocate(address_, kAllocated); }

  explicit TensorMemory(u32 address) : address_(address) {}

  AccumulatorTile accumulator(int index) const { return {address_ + index * C.block_m}; }
  WeightScales weight_scales(int stage) const { return {address_ + kFirstWeightScale + stage * WeightScales::kCount}; }
  XScales x_scales(int stage) const { return {address_ + kFirstXScale + stage * XScales::kCount}; }

 private:
  static constexpr int kAllocated = kColumns <= 128 ? 128 : kColumns <= 256 ? 256 : 512;  // must be a power of two

  u32 address_;
};

}  // namespace jbs::sm100
