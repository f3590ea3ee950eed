// These helpers take the backward kernel's gradients to global memory.
#pragma once

#include "common/attention/softmax.cuh"
#include "common/ptx/ordered_sum.cuh"
#include "sm90/attention/backward/config.cuh"

namespace jbs::attention {

// Stores `factor` times this thread's part of a row of an accumulator, if the row `exists`. Every lane must call this.
template <int kChannels, class Out>
__forceinline__ void store_row(Out* row, bool exists, const Accumulator<kChannels>& values, int half, float factor) {
  static_for<kChannels / 32>([&](int index) {
    const auto run = gather_eight_channels<Out>(values, half, index, [&](float value) { return value * factor; });
    if (exists) store_vector(row + 32 * index + threadIdx.x % 4 * 8, run);
  });
}

// Returns the scale that the caller gave, which dQ and dK lack until they are stored.
inline float natural_scale(const Sizes& sizes) { return sizes.scale * (1 / kLog2E); }

// `DqSums` has dQ's float32 sums over the tiles of keys. Both arrays are [sequences, heads, query tiles, rounds].
template <BackwardConfig C, Features F>
struct DqSums {
  using Blocks = DqBlocks<C, F>;

  DqPartial* sums;
  Semaphore* semaphores;  // one more than the last tile of keys that has been added, or zero

  // Adds the next partial of a pipeline to sum number `index`, after those of all earlier tiles of keys.
  __forceinline__ void add(auto& pipeline, const KeyTile& work, int query_tile, u32 index) const {
    const bool is_leader = threadIdx.x % 32 == 0, is_first = query_tile >= work.previous_end;
    if (is_leader && !is_first) semaphores[index].acquire(work.index);
    __syncwarp();
    const DqPartial& partial = pipeline.acquire();
    if (is_leader) {
      store_or_add_floats(!is_first, &sums[index], &partial, sizeof(partial));
      wait_for_store_reads<0>();
    }
    pipeline.release_current();
    if (is_leader) semaphores[index].release(work.index + 1);
  }

  // Scales and casts one sum for each CTA. This is the body of a kernel that follows the backward kernel.
  template <class Out>
  __forceinline__ void finish(const Sizes& sizes, Out* dq) const {
    const int consumer = warpgroup_index(), round = blockIdx.x % Blocks::kRounds;
    const u32 tiles = ceil_div(sizes.queries, C.queries), tile = blockIdx.x / Blocks::kRounds, head = tile / tiles;
    pdl_wait();

    const auto block = semaphores[blockIdx.x].value != 0 ? sums[blockIdx.x].load(consumer) : Accumulator<64>{};
    static_for<2>([&](int half) {
      const int query = tile % tiles * C.queries + 64 * Blocks::query_atom(round, consumer) + fragment_row() + 8 * half;
      const u64 row = (u64(head / F.heads) * sizes.queries + query) * F.heads + head % F.heads;
      store_row(dq + row * F.head_size + 64 * Blocks::channel_atom(round, consumer), query < sizes.queries, block, half,
                natural_scale(sizes));
    });
  }
};

}  // namespace jbs::attention
