// These types hold the sums that a backward kernel's gradients come from, and take them to global memory.
#pragma once

#include "common/attention/backward/config.cuh"
#include "common/attention/softmax.cuh"
#include "common/ptx/semaphore.cuh"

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

// `KvSums` has a consumer's dK and dV, in registers. A consumer has 64 keys. With heads of 256 those would not fit, so
// there both consumers have the same keys, and each keeps half of the channels.
template <BackwardConfig C, Features F>
struct KvSums {
  static constexpr bool kSharesKeys = C.keys == 64;
  static constexpr int kChannels = kSharesKeys ? F.head_size / kConsumers : F.head_size;

  const int consumer;
  Accumulator<kChannels> dk{}, dv{};

  int first_key() const { return kSharesKeys ? 0 : 64 * consumer; }
  int first_channel() const { return kSharesKeys ? kChannels * consumer : 0; }
  // Returns the place in the tile of one of this thread's two keys.
  int key(int half) const { return first_key() + fragment_row() + 8 * half; }

  // Stores both, in arrays that are [sequences, keys, KV heads, splits, channels]. Keys that no query sees get zeros.
  template <class Out>
  __forceinline__ void store(const Sizes& sizes, const KeyTile& work, Out* key_gradient, Out* value_gradient) const {
    if constexpr (C.has_kv_gradients) {
      static_for<2>([&](int half) __attribute__((always_inline)) {
        const int own = work.index * C.keys + key(half);
        const u64 row = (u64(work.sequence) * sizes.keys + own) * (F.kv_heads * C.splits) + work.split;
        const u64 offset = row * F.head_size + first_channel();
        store_row(key_gradient + offset, own < sizes.keys, dk, half, natural_scale(sizes));
        // A key that was not finite has a dK of NaN, and a dV that came from the P of its cleaned elements.
        store_row(value_gradient + offset, own < sizes.keys, dv, half,
                  isnan(dk.values[2 * half]) ? from_bits(kNanBits) : 1);
      });
    }
  }
};

// A `DqStrip` is 16 queries by 64 channels of dQ, in the order of a warp's accumulators.
struct DqStrip {
  using N8 = Vector<float, 4>;

  N8 fragments[64 / kFragmentM][32];

  // Returns this thread's part of an n8 fragment.
  N8* own(int n8) { return &fragments[n8][threadIdx.x % 32]; }
  const N8* own(int n8) const { return &fragments[n8][threadIdx.x % 32]; }

  __forceinline__ void store(const Accumulator<64>& strip) {
    static_for<64 / kFragmentM>([&](int n8) {
      const float* values = &strip.values[4 * n8];
      store_vector(own(n8), N8{values[0], values[1], values[2], values[3]});
    });
  }

  __forceinline__ Accumulator<64> load() const {
    Accumulator<64> strip;
    static_for<64 / kFragmentM>([&](int n8) {
      const auto values = load_vector<N8>(own(n8));
      static_for<4>([&](int i) { strip.values[4 * n8 + i] = values[i]; });
    });
    return strip;
  }
};

// `DqSums` has dQ's float32 sums over the tiles of keys. A tile of dQ is cut into strips, first along the queries and
// then along the channels. A step computes them in `kRounds` rounds, and each round adds to one `Partial`.
template <BackwardConfig C, Features F>
struct DqSums {
  static constexpr int kQueryStrips = C.queries / 16, kTileStrips = kQueryStrips * F.head_size / 64;
  static constexpr int kStrips = smaller(kTileStrips, kConsumerThreads / 32), kRounds = kTileStrips / kStrips;

  struct Partial {
    DqStrip strips[kStrips];
  };

  // Both arrays are [sequences, heads, query tiles, rounds].
  Partial* sums;
  Semaphore* semaphores;  // one more than the last tile of keys that has been added, or zero

  static int first_query(int strip) { return strip % kQueryStrips * 16; }
  static int first_channel(int strip) { return strip / kQueryStrips * 64; }
  static int strip_at(int query, int channel) { return channel / 64 * kQueryStrips + query / 16; }

  // Scales and casts one sum for each CTA, a strip to a warp. This is the body of a kernel that follows the main one.
  template <class Out>
  __forceinline__ void finish(const Sizes& sizes, Out* dq) const {
    const u32 warp = threadIdx.x / 32, strip = blockIdx.x % kRounds * kStrips + warp;
    const u32 tiles = ceil_div(sizes.queries, C.queries), tile = blockIdx.x / kRounds, head = tile / tiles;
    pdl_wait();

    const auto sum = semaphores[blockIdx.x].value != 0 ? sums[blockIdx.x].strips[warp].load() : Accumulator<64>{};
    static_for<2>([&](int half) {
      const int query = tile % tiles * C.queries + first_query(strip) + threadIdx.x % 32 / 4 + 8 * half;
      const u64 row = (u64(head / F.heads) * sizes.queries + query) * F.heads + head % F.heads;
      store_row(dq + row * F.head_size + first_channel(strip), query < sizes.queries, sum, half, natural_scale(sizes));
    });
  }
};

}  // namespace jbs::attention
