// The dispatch kernel of an MoE layer sorts the tokens' choices by expert, and copies each token to the row of each of
// its choices. It is a stable counting sort, whose results jax_blockscale/reference/routing.py defines.
//
// A CTA takes a range of tokens. It counts all choices for itself, which costs less than a second kernel would, so no
// CTA waits for another.
#pragma once

#include "common/ptx/warp.cuh"
#include "common/util/vector.cuh"

namespace jbs {

struct Dispatching {
  int tokens, top_k, experts;
  int row_vectors;           // accesses of one `Unit` that copy a row
  int blocks, block_tokens;  // CTAs for each of the batch, and tokens for each CTA
};

// `Dispatch` sorts into a bucket for each local expert, and a last bucket for the choices of all other experts.
template <int kMaxBuckets, int kThreads, class Unit>
class Dispatch {
 public:
  __forceinline__ static void run(const void* x, const int32* ids, const int32* offsets, void* rows, int32* sizes,
                                  int32* places, const Dispatching& d) {
    __shared__ Counts counts;
    const u64 batch = blockIdx.x / d.blocks, choices = d.tokens * d.top_k;
    const int first = blockIdx.x % d.blocks * d.block_tokens, tokens = min(d.block_tokens, d.tokens - first);
    const Dispatch self{d, counts, ids + batch * choices, offsets[batch], first * d.top_k, tokens * d.top_k};
    places += batch * choices + self.first_choice;

    const Unit* from = static_cast<const Unit*>(x) + (batch * d.tokens + first) * d.row_vectors;
    if (threadIdx.x < tokens * d.row_vectors) prefetch_to_l1(from + threadIdx.x);
    self.count();
    if (threadIdx.x < 32) {
      self.find_starts(first == 0 ? sizes + batch * d.experts : nullptr);
      self.place(places);
    }
    __syncthreads();
    self.copy(from, static_cast<Unit*>(rows) + batch * choices * d.row_vectors, places, tokens * d.row_vectors);
  }

  struct Counts {
    u32 earlier[kMaxBuckets];  // counts of the choices before this CTA's; later, each bucket's next free row
    u32 rest[kMaxBuckets];     // counts of this CTA's choices and of those after them
  };

  const Dispatching& d;
  Counts& counts;
  const int32* ids;
  int offset, first_choice, own_choices;

 private:
  static constexpr int kInFlight = 4;

  u32 bucket(int id) const { return id < offset ? d.experts : min(u32(id) - u32(offset), d.experts); }

  void count() const {
    const int choices = d.tokens * d.top_k;
    for (int i = threadIdx.x; i <= d.experts; i += kThreads) counts.earlier[i] = counts.rest[i] = 0;
    __syncthreads();
    for (int first = threadIdx.x; first < choices; first += kInFlight * kThreads) {
      int loaded[kInFlight];
      static_for<kInFlight>([&](int i) { loaded[i] = ids[min(first + i * kThreads, choices - 1)]; });
      static_for<kInFlight>([&](int i) {
        const int choice = first + i * kThreads;
        if (choice < choices) atomicAdd(&(choice < first_choice ? counts.earlier : counts.rest)[bucket(loaded[i])], 1);
      });
    }
    __syncthreads();
  }

  // Turns the counts into the first row of this CTA's choices in each bucket, and writes the experts' `sizes` unless
  // that is null. One warp calls it.
  void find_starts(int32* sizes) const {
    for (int first = 0, start = 0; first <= d.experts; first += 32) {
      const int i = first + threadIdx.x;
      const u32 size = i <= d.experts ? counts.earlier[i] + counts.rest[i] : 0, end = start + running_sum(size);
      if (i <= d.experts) counts.earlier[i] += end - size;
      if (i < d.experts && sizes != nullptr) sizes[i] = size;
      start = __shfl_sync(~0u, end, 31);
    }
  }

  // Gives each choice its row, complemented if its expert is not local. One warp goes through the choices in order,
  // which makes the sort stable.
  void place(int32* places) const {
    for (int first = 0; first < own_choices; first += 32) {
      const int choice = first + threadIdx.x;
      const u32 own = choice < own_choices ? bucket(ids[first_choice + choice]) : d.experts;
      const u32 peers = __match_any_sync(~0u, own);
      __syncwarp();
      const int row = counts.earlier[own] + __popc(peers & ((1u << threadIdx.x) - 1));
      __syncwarp();
      if (peers >> threadIdx.x == 1) counts.earlier[own] = row + 1;
      if (choice < own_choices) places[choice] = own < d.experts ? row : ~row;
    }
  }

  void copy(const Unit* from, Unit* rows, const int32* places, u32 vectors) const {
    for (u32 first = threadIdx.x; first < vectors; first += kInFlight * kThreads) {
      Unit loaded[kInFlight];
      static_for<kInFlight>(
          [&](int i) { loaded[i] = load_vector<Unit>(from + min(first + i * kThreads, vectors - 1)); });
      static_for<kInFlight>([&](int i) {
        const u32 vector = first + i * kThreads, token = vector / d.row_vectors;
        if (vector >= vectors) return;
#pragma unroll 4
        for (int j = 0; j < d.top_k; ++j) {
          const int place = places[token * d.top_k + j];
          rows[u64(max(place, ~place)) * d.row_vectors + vector % d.row_vectors] = loaded[i];
        }
      });
    }
  }
};

}  // namespace jbs
