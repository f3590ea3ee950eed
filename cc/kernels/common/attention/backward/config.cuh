// These types give the shape of attention's backward kernels, which are in sm90/attention and sm80/attention.
//
// The names are FlashAttention's. S is the scores and P the probabilities. dO is the result's cotangent, and dP, dS,
// dQ, dK and dV are gradients. Delta is the dot product of a query's result with its dO, so that dS = P (dP - delta).
//
// A CTA keeps a tile of keys and values in shared memory, and each *step* takes one tile of one head's queries and
// cotangents. S and dP are computed transposed, so P and dS are the next matmuls' operands straight from registers.
// Only dS also goes through shared memory, for dQ. Two warpgroups, the consumers, do the matmuls.
#pragma once

#include "common/attention/problem.cuh"
#include "common/attention/smem_tile.cuh"

namespace jbs::attention {

constexpr int kConsumers = 2, kConsumerThreads = kConsumers * kWarpgroupThreads;

// `BackwardConfig` is the shape of a CTA. jax_blockscale/backends/cuda/attention/backward.py explains each field.
struct BackwardConfig {
  int queries, keys, splits;
  bool has_kv_gradients;
};

// A `KeyTile` is the unit of work: a tile of one KV head's keys, and the tiles of queries that may see any of them.
struct KeyTile {
  int sequence;
  int split;  // which query heads it takes, counted over all KV heads, each of whose GQA group has `splits` splits
  int index;
  int first_query_tile, end_query_tile;
  int previous_end;  // the `end_query_tile` of the tile of keys before this one, or zero

  bool is_empty() const { return first_query_tile >= end_query_tile; }
  // Returns whether no earlier tile of keys adds to this tile of dQ.
  bool is_first_at(int query_tile) const { return query_tile >= previous_end; }
};

// A `KeyRow` is a key, and what says which queries see it.
struct KeyRow {
  int key;
  Span queries;
  int segment;
};

template <BackwardConfig C, Features F>
struct KeysAndValues {
  SmemTile<C.keys, F.head_size> keys, values;
};

// `QueryStatistics` has what the softmax's gradient needs of each query in a tile.
template <int kQueries>
struct QueryStatistics {
  float log_sum_exp[kQueries];  // in units of log2
  float delta[kQueries];        // its lowest bit is set if the query or its cotangent may not be finite
};

template <BackwardConfig C, Features F>
struct QueriesAndCotangents {
  SmemTile<C.queries, F.head_size> queries, cotangents;
  QueryStatistics<C.queries> statistics;
};

}  // namespace jbs::attention
