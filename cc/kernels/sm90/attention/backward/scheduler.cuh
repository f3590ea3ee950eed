// The scheduler hands out tiles of keys to the CTAs of the backward kernel, and so fixes the order of dQ's sums.
//
// Tiles of keys add to a tile of dQ in ascending order. A CTA takes its next tile from a counter, so it only ever waits
// for a tile that a running CTA has already taken, however few of them the GPU runs at once. It seldom waits at all:
// every CTA goes through the queries from the last to the first, and so stays behind those that started before it.
#pragma once

#include "sm90/attention/backward/config.cuh"

namespace jbs::attention {

template <BackwardConfig C, Features F, class Bias>
struct BackwardScheduler {
  const Problem<F, Bias>& problem;
  // `segment_spans` is [sequences, key tiles]. Outside a tile's span, no query has the segment id of any of its keys.
  // Neither end of the spans ever falls, so the tiles of keys that add to one tile of dQ are consecutive.
  const Pair<int>* segment_spans;
  // The KV heads of all sequences are taken in sections of this many, whose queries then stay in L2. A section starts
  // with the first keys of all its heads, which under a causal mask are the most work.
  int section_heads;
  int* counter;

  // Takes the next tile of keys for the calling warp's CTA. When none is left, the result is not `is_work`.
  __forceinline__ KeyTile take() const {
    const u32 ticket = uniform(threadIdx.x % 32 == 0 ? atomicAdd(counter, 1) : 0);
    const u32 heads = problem.sizes.batch * F.kv_heads, section = section_heads * key_tiles();
    if (ticket >= heads * key_tiles()) return {.sequence = -1};
    const u32 first_head = ticket / section * section_heads, own_heads = min(section_heads, heads - first_head);
    const u32 head = first_head + ticket % section % own_heads;
    const int index = ticket % section / own_heads;

    const Sequence sequence = problem.sequence(head / F.kv_heads);
    const Span own = query_tiles_of(sequence, index);
    const int previous_end = index > 0 ? query_tiles_of(sequence, index - 1).end : 0;
    return {sequence.index, int(head % F.kv_heads), index, own.start, own.end, previous_end};
  }

  static bool is_work(const KeyTile& work) { return work.sequence >= 0; }

  // Calls `visit(query_tile, head)` for each step of a tile of keys.
  __forceinline__ static void for_each_step(const KeyTile& work, auto visit) {
#pragma unroll 1
    for (int step = work.end_query_tile * F.gqa_group() - 1; step >= work.first_query_tile * F.gqa_group(); --step) {
      visit(u32(step) / F.gqa_group(), work.kv_head * F.gqa_group() + u32(step) % F.gqa_group());
    }
  }

  // Returns the index of a tile of queries in an array that is [sequences, heads, query tiles].
  u32 query_tile_index(const KeyTile& work, int query_tile, int head) const {
    return (u32(work.sequence) * F.heads + head) * ceil_div(problem.sizes.queries, C.queries) + query_tile;
  }

  // Returns the queries that see any of `count` keys, as far as the window and the lengths go.
  Span queries_of(const Sequence& sequence, int first_key, int count = 1) const {
    const int end = min(min(first_key + count, sequence.keys) + problem.sizes.window_left, sequence.queries);
    return {max(first_key - problem.sizes.window_right, 0), first_key < sequence.keys ? max(end, 0) : 0};
  }

 private:
  u32 key_tiles() const { return ceil_div(problem.sizes.keys, C.keys); }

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
