// `BackwardShared` is what Hopper's backward kernel for attention holds in shared memory.
#pragma once

#include "common/attention/backward/gradients.cuh"
#include "common/pipeline/tma_pipeline.cuh"
#include "sm90/wgmma.cuh"

namespace jbs::attention {

using namespace sm90;

constexpr int kDqWriters = 2;  // the warps that add to dQ, each of which has a stage of its own

template <BackwardConfig C, Features F>
struct BackwardShared {
  static constexpr int kQueryStages = F.head_size < 256 ? 2 : 1;

  using Ds = SmemTile<64 * kConsumers, C.queries>;  // dS transposed: each consumer has 64 rows
  using Work = TmaPipeline<KeyTile, 2, 1>;
  using Keys = TmaPipeline<KeysAndValues<C, F>, 1, 1>;
  using Queries = TmaPipeline<QueriesAndCotangents<C, F>, kQueryStages, 1>;
  using Dq = TmaPipeline<typename DqSums<C, F>::Partial, kDqWriters, 1>;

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
