// These types give the shape of Hopper's backward kernel for attention, and what it holds in shared memory.
//
// The names are FlashAttention's. S is the scores and P the probabilities. dO is the result's cotangent, and dP, dS,
// dQ, dK and dV are gradients. Delta is the dot product of a query's result with its dO, so that dS = P (dP - delta).
#pragma once

#include "common/attention/problem.cuh"
#include "common/attention/smem_tile.cuh"
#include "common/pipeline/tma_pipeline.cuh"
#include "sm90/wgmma.cuh"

namespace jbs::attention {

using namespace sm90;

constexpr int kConsumers = 2, kConsumerThreads = kConsumers * kWarpgroupThreads;
constexpr int kDqWriters = 2;  // the warps that add to dQ, each of which has a stage of its own

// `BackwardConfig` is the shape of a CTA. jax_blockscale/backends/cuda/sm90/attention/backward.py chooses it and
// explains each field.
struct BackwardConfig {
  int queries, keys, stages;
  bool has_kv_gradients;
};

// A `KeyTile` is the unit of work: a tile of one KV head's keys, and the tiles of queries that may see any of them.
struct KeyTile {
  int sequence, kv_head, index;
  int first_query_tile, end_query_tile;
  int previous_end;  // the `end_query_tile` of the tile of keys before this one, or zero

  bool is_empty() const { return first_query_tile >= end_query_tile; }
};

// A `DqPartial` has a block of 64 queries by 64 channels of dQ from each consumer, in the order of its accumulators.
struct DqPartial {
  Vector<float, 4> fragments[kConsumers][64 / kFragmentM][kWarpgroupThreads];

  __forceinline__ void store(const Accumulator<64>& block, int consumer) {
    static_for<64 / kFragmentM>([&](int i) {
      const float* own = &block.values[4 * i];
      store_vector(&fragments[consumer][i][warpgroup_thread()], Vector<float, 4>{own[0], own[1], own[2], own[3]});
    });
  }

  __forceinline__ Accumulator<64> load(int consumer) const {
    Accumulator<64> block;
    static_for<64 / kFragmentM>([&](int i) {
      const auto own = load_vector<Vector<float, 4>>(&fragments[consumer][i][warpgroup_thread()]);
      static_for<4>([&](int j) { block.values[4 * i + j] = own[j]; });
    });
    return block;
  }
};

// `DqBlocks` cuts a tile of dQ into blocks, which the consumers compute in rounds of one `DqPartial`.
template <BackwardConfig C, Features F>
struct DqBlocks {
  static constexpr int kAtoms = F.head_size / 64, kRounds = C.queries / 64 * kAtoms / kConsumers;

  static int query_atom(int round, int consumer) { return (round * kConsumers + consumer) / kAtoms; }
  static int channel_atom(int round, int consumer) { return (round * kConsumers + consumer) % kAtoms; }
};

// `QueryStatistics` has what the softmax's gradient needs of each query in a tile.
template <int kQueries>
struct QueryStatistics {
  float log_sum_exp[kQueries];  // in units of log2
  float delta[kQueries];
};

template <BackwardConfig C, Features F>
struct BackwardShared {
  struct KeysAndValues {
    SmemTile<C.keys, F.head_size> keys, values;
  };
  struct QueriesAndCotangents {
    SmemTile<C.queries, F.head_size> queries, cotangents;
    QueryStatistics<C.queries> statistics;
  };
  using Ds = SmemTile<64 * kConsumers, C.queries>;  // dS transposed: each consumer has 64 rows

  using Work = TmaPipeline<KeyTile, 2, 1>;
  using Keys = TmaPipeline<KeysAndValues, 1, 1>;
  using Queries = TmaPipeline<QueriesAndCotangents, C.stages, 1>;
  using Dq = TmaPipeline<DqPartial, kDqWriters, 1>;

  typename Keys::Stages keys;
  typename Queries::Stages queries;
  Ds ds[2];
  typename Dq::Stages dq;
  typename Work::Stages work;
  typename Keys::Barriers key_barriers;
  typename Queries::Barriers query_barriers;
  typename Dq::Barriers dq_barriers;
  typename Work::Barriers work_barriers;

  void init() {
    key_barriers.init(4 * kConsumers);
    query_barriers.init(4 * kConsumers);
    dq_barriers.init(1, 4 * kConsumers);
    work_barriers.init(4 * kConsumers + kDqWriters);
  }
};

}  // namespace jbs::attention
