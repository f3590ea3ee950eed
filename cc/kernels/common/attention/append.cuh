// The append kernel quantizes a few new tokens into a KV cache and updates the cache's lengths, all in place.
//
// One CTA takes one sequence, and reads no other sequence's state. A row is one head of one token. `kLanes`
// neighbouring lanes share a row, and each of them has a run of `kAppendRun` neighbouring channels.
#pragma once

#include "common/format/blocks.cuh"

namespace jbs {

constexpr int kAppendRun = 8;

struct AppendSizes {
  int tokens, heads;
  int capacity;
  int room;  // the length up to which a sequence has slots, which in a ring is more than its capacity
  int max_length;
  int pages, page_size, table_columns;
};

// `CacheState` has the arrays that say which tokens each sequence holds. Each `new_` pointer is the same buffer as the
// pointer before it.
struct CacheState {
  const int32* lengths;
  int32* new_lengths;
  const int32* held;
  int32* new_held;
};

// A `HeadSlot` says where in the cache a thread's run belongs, and whether it is stored at all.
struct HeadSlot {
  u64 row;
  int channel;
  bool is_stored;
};

// A `PlainWriter` stores rows of `kWidth` channels in an unquantized cache.
template <int kWidth_, class T>
struct PlainWriter {
  static constexpr int kWidth = kWidth_;
  T* data;

  // Stores a run. A finite value that is too large for T saturates to T's largest.
  template <int>
  void store(HeadSlot slot, Vector<float, kAppendRun> run) const {
    if constexpr (!kSame<T, float>) {
      constexpr u32 kLargestBits = kSame<T, float16> ? 0x477fe000 : 0x7f7f0000;
      static_for<kAppendRun>([&](int i) {
        const u32 sign = to_bits(run[i]) & kSignBit, magnitude = to_bits(run[i]) ^ sign;
        if (kLargestBits < magnitude && magnitude < kInfinityBits) run[i] = from_bits(sign | kLargestBits);
      });
    }
    if (slot.is_stored) store_vector(data + slot.row * kWidth + slot.channel, narrow<T>(run));
  }
};

// A `QuantizedWriter` stores rows with a scale for each `kBlock` channels, or for the whole row if `kBlock` is zero. In
// NVFP4 each row has a tensor scale too.
template <int kWidth_, Encoding E, int kBlock, class Scale, Rule kRule>
struct QuantizedWriter {
  static constexpr int kWidth = kWidth_, kBlockWidth = kBlock == 0 ? kWidth : kBlock;
  u8* data;
  StoredScale<Scale>* scales;
  float* tensor_scales;

  // Quantizes and stores a run. Lanes exchange their maxima, so the whole warp must call this, even lanes that store
  // nothing.
  template <int kLanes>
  void store(HeadSlot slot, const Vector<float, kAppendRun>& run) const {
    const float amax = max_of_lanes<kBlock == 0 ? kLanes : kBlock / kAppendRun>(largest_magnitude(run));
    float tensor_scale = 1;
    if constexpr (kSame<Scale, float8_e4m3fn>) {
      const float head_amax = max_of_lanes<kLanes>(to_bits(amax) < kInfinityBits ? amax : 0);
      tensor_scale = float_scale(head_amax, E.largest() * widen(float8_e4m3fn{0x7e}));
      if (slot.is_stored && slot.channel == 0) tensor_scales[slot.row] = tensor_scale;
    }
    if (!slot.is_stored) return;
    const auto scale = choose_scale(Scale{}, E, kRule, amax, run, tensor_scale);
    const u64 element = slot.row * kWidth + slot.channel;
    store_codes<E.bits>(data + element / 8 * E.bits, encode_run(E, scale, run, ToNearest{}), scale.is_finite);
    if (slot.channel % kBlockWidth == 0) scales[element / kBlockWidth] = scale.stored;
  }
};

// Appends each sequence's first `counts` tokens, or all of them if `counts` is null. If `table` is null, each sequence
// has one page. The rules must stay those of `KVStore.after_append` in jax_blockscale/problems/kv_store.py, which
// explains `held`.
template <int kLanes, int kThreads, class Writer>
__forceinline__ void append(CacheState state, Writer keys, Writer values, const int32* table, const auto* key,
                            const auto* value, const int32* counts, const AppendSizes& a) {
  const u64 sequence = blockIdx.x;
  const int rows = a.tokens * a.heads, channel = threadIdx.x % kLanes * kAppendRun;
  const auto load = [&]<class T>(const T* from, int row) {
    Vector<T, kAppendRun> run{};
    if (row < rows && channel < Writer::kWidth) {
      run = load_vector<decltype(run)>(from + (sequence * rows + row) * Writer::kWidth + channel);
    }
    return run;
  };

  // Start the first loads now, since they do not depend on the lengths.
  auto next_key = load(key, threadIdx.x / kLanes);
  auto next_value = load(value, threadIdx.x / kLanes);

  // Work out the positions from `first` to `end` that the sequence will hold.
  const auto slot_of = [&](int position) { return u32(position) % a.capacity; };
  const auto page_of = [&](int position) {
    return table ? u32(table[sequence * a.table_columns + slot_of(position) / a.page_size]) : u32(sequence);
  };
  const int start = state.lengths[sequence];
  const int count = counts ? larger(smaller(counts[sequence], a.tokens), 0) : a.tokens;
  const int length = start + smaller(count, a.max_length - start);
  const int oldest = state.held[2 * sequence], mark = state.held[2 * sequence + 1];
  // A mark past the length tells where a shared page begins, so no CTA need read another sequence's length or pages.
  const bool has_limit = mark > start;
  // The tokens already held had room, so only an unmapped page among the new tokens' can end the range early.
  int end = smaller(mark, start);
  if (end == start) {
    while (end < smaller(length, has_limit ? mark - 1 : a.room) && page_of(end) < a.pages) ++end;
  }
  const int first = larger(oldest, end - a.capacity);

  // Quantize and store the rows. Each pass starts the loads of the next.
  for (int pass = 0; pass < rows; pass += kThreads / kLanes) {
    const int row = pass + threadIdx.x / kLanes, position = start + row / a.heads;
    const auto key_run = widen(next_key), value_run = widen(next_value);
    next_key = load(key, row + kThreads / kLanes);
    next_value = load(value, row + kThreads / kLanes);

    HeadSlot slot{0, channel, first <= position && position < end && channel < Writer::kWidth};
    if (slot.is_stored) {
      slot.row = (u64(page_of(position)) * a.heads + row % a.heads) * a.page_size + slot_of(position) % a.page_size;
    }
    keys.template store<kLanes>(slot, key_run);
    values.template store<kLanes>(slot, value_run);
  }

  // Update the state. It is overwritten in place, so every thread must have read it first.
  __syncthreads();
  if (threadIdx.x == 0) {
    state.new_lengths[sequence] = length;
    state.new_held[2 * sequence] = first;
    state.new_held[2 * sequence + 1] = has_limit && end == length ? mark : end;
  }
}

}  // namespace jbs
