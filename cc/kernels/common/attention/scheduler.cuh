// The scheduler shares out the queries among the CTAs of a flash kernel, and writes their results.
#pragma once

#include "common/attention/problem.cuh"

namespace jbs::attention {

// A `WorkTile` is a tile of one head's queries, for one split of the result's channels. Its tiles of keys are taken
// from the last to the first.
struct WorkTile {
  Sequence sequence;
  int head, first_query, channel_split;
  Span span;      // the keys that any of its queries may see
  int last_tile;  // the first key of its last tile of keys
  int tiles;      // its tiles of keys: at least one, though that may be wholly masked
};

// A `Scheduler` orders the work tiles so that CTAs that run together have the same few heads, whose keys then stay in
// L2.
//
// `C` gives a work tile's queries and channels, and the keys in a tile. If `kIsRecompute`, the kernel follows an FP8
// one, and takes only the work tiles that outliers.cuh has flagged.
template <auto C, Features F, class Bias, bool kIsRecompute>
struct Scheduler {
  static constexpr int kChannelSplits = F.value_size / C.channels;

  const Problem<F, Bias>& problem;
  // `segment_spans` is [sequences, query tiles]. Outside a tile's span, no key has the segment id of any of its
  // queries.
  const Pair<int>* segment_spans;
  // If `pairs` is 1, a CTA takes a late tile of queries and then an early one. Under a causal mask, every such pair is
  // the same amount of work.
  int pairs;
  const bool* needs_recompute;  // [sequences, heads, tiles of `kRecomputeQueries`]

  // Returns whether this CTA has any work, which in a ragged step it may not, and waits until it can start that.
  __forceinline__ bool start() const {
    const bool has_work = !F.is_ragged || exists(blockIdx.x);
    if (has_work || blockIdx.x == 0) problem.wait_for_keys();
    return has_work;
  }

  bool exists(u32 index) const { return index / query_tiles() / kChannelSplits / F.heads < problem.batch(); }

  // Calls `visit` with each work tile of this CTA, in a persistent kernel whose work is known at launch.
  template <bool kAreAligned>
  __forceinline__ void for_each(auto visit) const {
    for (u32 iteration = 0;; ++iteration) {
      const u32 index = (((iteration >> pairs) * gridDim.x + blockIdx.x) << pairs) + (iteration & pairs);
      if (!exists(index)) return;
      if (const WorkTile own = work<kAreAligned>(index); !skips(own)) visit(own);
    }
  }

  __forceinline__ bool skips(const WorkTile& work) const {
    if constexpr (!kIsRecompute) return false;
    static_assert(C.queries() <= 3 * kRecomputeQueries / 2, "its queries must lie in at most two tiles");
    const int queries = problem.sizes.queries, last = min(work.first_query + C.queries(), queries) - 1;
    const bool* tiles =
        needs_recompute + (u64(work.sequence.index) * F.heads + work.head) * ceil_div(queries, kRecomputeQueries);
    pdl_wait();
    return !(tiles[work.first_query / kRecomputeQueries] | tiles[last / kRecomputeQueries]);
  }

  // Returns work tile number `index`. If `kAreAligned`, its tiles of keys start at multiples of their size. Otherwise
  // the last one ends with the last visible key, so that no slot after that is read.
  template <bool kAreAligned>
  __forceinline__ WorkTile work(u32 index) const {
    if constexpr (F.is_ragged) index = in_order_of_entries(index);
    const u32 tiles = query_tiles(), place = index % tiles, head = index / tiles / kChannelSplits;
    const u32 batch = head / F.heads;
    const int tile = (place & pairs) != 0 ? place / 2 : tiles - 1 - (place >> pairs);
    const Sequence sequence = problem.sequence(batch);
    Span span = problem.span(sequence, tile * C.queries(), C.queries());
    if constexpr (F.has_segments) {
      const Pair<int> own = segment_spans[u64(batch) * tiles + tile];
      span = {max(span.start, own[0]), min(span.end, own[1])};
    }
    const int end = kAreAligned ? round_up(max(span.end, 1), C.keys) : span.end;
    return {sequence,
            int(head % F.heads),
            tile * C.queries(),
            int(index / tiles % kChannelSplits),
            span,
            end - C.keys,
            max(ceil_div(end - span.start, C.keys), 1)};
  }

  u32 query_tiles() const { return F.is_ragged ? 1 : ceil_div(problem.sizes.queries, C.queries()); }

  // Renumbers a ragged step's work tile. A few neighbouring entries, which are mostly of one sequence and so share
  // their keys, are taken together for one head after another.
  u32 in_order_of_entries(u32 index) const {
    constexpr u32 kTogether = 8, kEntryTiles = F.heads * kChannelSplits;
    const u32 first = index / (kTogether * kEntryTiles) * kTogether, place = index % (kTogether * kEntryTiles);
    const u32 entries = min(problem.batch() - first, kTogether);
    return (first + place % entries) * kEntryTiles + place / entries;
  }

  // Normalises and stores this thread's channels of `query`, and of the query eight further on.
  template <class Out>
  __forceinline__ void write(const WorkTile& work, int query, const auto& softmax, Out* out, float* log_sum_exp) const {
    static_for<2>([&](auto half) __attribute__((always_inline)) {
      const bool exists = query + 8 * half < problem.written_queries(work.sequence);
      const u32 row = problem.query_row_index(work.sequence, query + 8 * half, work.head);
      const auto normalise =
          problem.normaliser(work.sequence, work.head, softmax.final_max(half), softmax.final_sum(half));
      Out* own = out + (u64(row) * kChannelSplits + work.channel_split) * C.channels + threadIdx.x % 4 * 8;
      static_for<C.channels / 32>([&](int index) {
        const Vector<Out, 8> run = softmax.template eight_channels<Out>(half, index, normalise);
        if (exists) store_vector(own + 32 * index, run);
      });
      if (exists && work.channel_split == 0 && threadIdx.x % 4 == 0) log_sum_exp[row] = normalise.log_sum_exp;
    });
  }
};

}  // namespace jbs::attention
