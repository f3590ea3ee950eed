// How the flash kernel is shaped, and how its blocks share out the queries.
#pragma once

#include "common/attention/problem.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/wgmma.cuh"

namespace jbs::attention {

using namespace sm90;

// Mirrors Config in jax_blockscale/backends/cuda/sm90/flash.py, which explains each field.
struct Flash {
  int consumers, keys, channels, stages, producer_registers;
  bool takes_turns;

  constexpr int queries() const { return 64 * consumers; }
};

// A tile of one head's queries, for some channels of the result. It takes tiles of keys from the last to the first.
struct Work {
  Sequence sequence;
  int head, first_query, part;
  Span span;
  int last_tile, tiles;  // the first key of the last; and at least one, though it may be hidden
};

// Blocks that run together work on the same few heads, whose keys then stay in L2. If `pairs`, a block takes a late
// tile of queries and then an early one, which under a causal mask always add up to the same work.
template <Flash C, Features F, class Bias>
struct Scheduler {
  static constexpr int kParts = F.head_size / C.channels;

  const Problem<F, Bias>& problem;
  const Pair<int>* segment_spans;  // [sequences, tiles]: outside them no key shares an id with a query of the tile
  int pairs;

  // Unless tiles `kAreAligned`, the last ends with the last visible key, so that no slot after that is read.
  template <bool kAreAligned>
  __forceinline__ void for_each(auto visit) const {
    const u32 tiles = ceil_div(problem.sizes.queries, C.queries());
    for (u32 turn = 0;; ++turn) {
      const u32 index = (((turn >> pairs) * gridDim.x + blockIdx.x) << pairs) + (turn & pairs);
      const u32 place = index % tiles, head = index / tiles / kParts, batch = head / F.heads;
      if (batch >= problem.sizes.batch) return;

      const int tile = (place & pairs) != 0 ? place / 2 : tiles - 1 - (place >> pairs);
      const Sequence sequence = problem.sequence(batch);
      Span span = problem.span(sequence, tile * C.queries(), C.queries());
      if constexpr (F.has_segments) {
        const Pair<int> own = segment_spans[u64(batch) * tiles + tile];
        span = {max(span.start, own[0]), min(span.end, own[1])};
      }
      const int end = kAreAligned ? round_up(max(span.end, 1), C.keys) : span.end;
      visit(Work{sequence, int(head % F.heads), tile * C.queries(), int(index / tiles % kParts), span, end - C.keys,
                 max(ceil_div(end - span.start, C.keys), 1)});
    }
  }
};

// The three rings between the producer and the consumers.
template <Flash C, class Operands>
struct Rings {
  using Queries = Pipeline<typename Operands::Queries, 1, 1>;
  using Keys = Pipeline<typename Operands::Keys, C.stages, 1>;
  using Values = Pipeline<typename Operands::Values, C.stages, 1>;

  typename Queries::Stages queries;
  typename Keys::Stages keys;
  typename Values::Stages values;
  typename Queries::Barriers query_barriers;
  typename Keys::Barriers key_barriers;
  typename Values::Barriers value_barriers;

  void init(int producer_arrivals) {
    query_barriers.init(4 * C.consumers);
    key_barriers.init(4 * C.consumers, producer_arrivals);
    value_barriers.init(4 * C.consumers, producer_arrivals);
  }
};

}  // namespace jbs::attention
