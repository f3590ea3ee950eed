// The append kernel quantizes a few new tokens into a KV cache and updates the cache's lengths, all in place.
//
// One CTA takes one sequence, and reads no other sequence's state. `kLanes` lanes share a row (row_writers.cuh).
#pragma once

#include "common/attention/row_writers.cuh"
#include "common/ptx/pdl.cuh"

namespace jbs {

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

// Appends each sequence's first `counts` tokens, or all of them if `counts` is null. If `table` is null, each sequence
// has one page. The rules must stay those of `KVStore.after_append` in jax_blockscale/problems/kv_store.py, which
// explains `held`.
//
// If it `starts_early`, the table and the counts are complete already, so it updates the state before it calls `wait`.
// No earlier kernel of a call reads an array that a later one updates in place.
template <int kLanes, int kThreads>
__forceinline__ void append(CacheState state, const auto& keys, const auto& values, const int32* table,
                            const int32* counts, const AppendSizes& a, bool starts_early, auto wait) {
  const u64 sequence = blockIdx.x;
  const int rows = a.tokens * a.heads;
  const auto load = [&](const auto& from, int row) { return from.load(sequence * rows + row, row < rows); };

  // Start the first loads as soon as they may be, since they do not depend on the lengths.
  decltype(load(keys, 0)) next_key;
  decltype(load(values, 0)) next_value;
  const auto start_loads = [&] {
    wait();
    next_key = load(keys, threadIdx.x / kLanes);
    next_value = load(values, threadIdx.x / kLanes);
  };
  starts_early ? keys.prefetch(sequence * rows + threadIdx.x / kLanes % rows) : start_loads();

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

  // Update the state. It is overwritten in place, so every thread must have read it first.
  __syncthreads();
  if (threadIdx.x == 0) {
    state.new_lengths[sequence] = length;
    state.new_held[2 * sequence] = first;
    state.new_held[2 * sequence + 1] = has_limit && end == length ? mark : end;
  }
  if (starts_early) start_loads();

  // Quantize and store the rows. Each pass starts the loads of the next.
  for (int pass = 0; pass < rows; pass += kThreads / kLanes) {
    const int row = pass + threadIdx.x / kLanes, position = start + row / a.heads;
    const auto key = next_key;
    const auto value = next_value;
    next_key = load(keys, row + kThreads / kLanes);
    next_value = load(values, row + kThreads / kLanes);

    const bool is_stored = first <= position && position < end;
    const u64 page = is_stored ? page_of(position) : 0;
    const u64 target = (page * a.heads + row % a.heads) * a.page_size + slot_of(position) % a.page_size;
    keys.store(key, target, is_stored);
    values.store(value, target, is_stored);
  }
}

}  // namespace jbs
