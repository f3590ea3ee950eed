// The scheduler hands out tiles of keys to the CTAs of a backward kernel, and so fixes the order of dQ's sums.
//
// Tiles of keys add to a tile of dQ in ascending order. A CTA takes its next tile from a counter, so it only ever waits
// for a tile that a running CTA has already taken, however few of them the GPU runs at once. It seldom waits at all:
// every CTA goes through the queries from the last to the first, and so stays behind those that started before it.
#pragma once

#include "common/attention/backward/config.cuh"

namespace jbs::attention {

// A `Step` is one tile of one head's queries.
struct Step {
  int query_tile, head;
};

template <BackwardConfig C, Features F, class Bias>
struct BackwardScheduler {
  static constexpr int kSplits = F.kv_heads * C.splits, kSplitHeads = F.heads / kSplits;  // the splits of a sequence

  const Problem<F, Bias>& problem;
  // `segment_spans` is [sequences, key tiles]. Outside a tile's span, no query has the segment id of any of its keys.
  // Neither end of the spans ever falls, so the tiles of keys that add to one tile of dQ are consecutive.
  const Pair<int>* segment_spans;
  // The splits of all sequences are taken in sections of this many, whose queries then stay in L2. A section starts
  // with the first keys of all its splits, which under a causal mask are the most work.
  int section_splits;
  int* counter;

  // Takes the next tile of keys for the calling warp's CTA. When none is left, the result is not `is_work`.
  __forceinline__ KeyTile take() const {
    const u32 ticket = uniform(threadIdx.x % 32 == 0 ? atomicAdd(counter, 1) : 0);
    const u32 splits = problem.sizes.batch * kSplits, section = section_splits * key_tiles();
    if (ticket >= splits * key_tiles()) return {.sequence = -1};
    const u32 first_split = ticket / section * section_splits, own_splits = min(section_splits, splits - first_split);
    const u32 split = first_split + ticket % section % own_splits;
    const int index = ticket % section / own_splits;

    const Sequence sequence = problem.sequence(split / kSplits);
    const Span own = query_tiles_of(sequence, index);
    const int previous_end = index > 0 ? query_tiles_of(sequence, index - 1).end : 0;
    return {sequence.index, int(split % kSplits), index, own.start, own.end, previous_end};
  }

  static bool is_work(const KeyTile& work) { return work.sequence >= 0; }
  static int kv_head(const KeyTile& work) { return u32(work.split) / C.splits; }

  // A tile of keys takes its steps from the highest number down to the lowest.
  static int highest_step(const KeyTile& work) { return work.end_query_tile * kSplitHeads - 1; }
  static int lowest_step(const KeyTile& work) { return work.first_query_tile * kSplitHeads; }
  static Step step(const KeyTile& work, u32 number) {
    return {int(number / kSplitHeads), work.split * kSplitHeads + int(number % kSplitHeads)};
  }

  __forceinline__ static void for_each_step(const KeyTile& work, auto visit) {
#pragma unroll 1
    for (int number = highest_step(work); number >= lowest_step(work); --number) visit(step(work, number));
  }

  // Returns the index of a step's queries in an array that is [sequences, heads, query tiles].
  u32 query_tile_index(const KeyTile& work, Step step) const {
    return (u32(work.sequence) * F.heads + step.head) * ceil_div(problem.sizes.queries, C.queries) + step.query_tile;
  }

  // Returns the `KeyRow` of the key at `place` in a tile.
  KeyRow key_row(const KeyTile& work, int place) const {
    const int key = work.index * C.keys + place, keys = problem.sizes.keys;
    const int segment =
        F.has_segments ? __ldg(&problem.key_segments[u64(work.sequence) * keys + min(key, keys - 1)]) : 0;
    return {key, queries_of(problem.sequence(work.sequence), key), segment};
  }

 private:
  u32 key_tiles() const { return ceil_div(problem.sizes.keys, C.keys); }

  // Returns the queries that see any of `count` keys, as far as the window and the lengths go.
  Span queries_of(const Sequence& sequence, int first_key, int count = 1) const {
    const int end = min(min(first_key + count, sequence.keys) + problem.sizes.window_left, sequence.queries);
    return {max(first_key - problem.sizes.window_right, 0), first_key < sequence.keys ? max(end, 0) : 0};
  }

  Span query_tiles_of(const Sequence& sequence, int key_tile) const {
    Span span = queries_of(sequence, key_tile * C.keys, C.keys);
    if constexpr (F.has_segments) {
      const Pair<int> own = segment_spans[u64(sequence.index) * key_tiles() + key_tile];
      span = {max(span.start, own[0]), min(span.end, own[1])};
    }
    return {span.start / C.queries, ceil_div(span.end, C.queries)};
  }
};

}  // namespace jbs::attention
