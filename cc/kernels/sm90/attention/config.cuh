// How the flash kernel is shaped, and what it holds in shared memory.
#pragma once

#include "common/attention/scheduler.cuh"
#include "common/pipeline/tma_pipeline.cuh"
#include "sm90/wgmma.cuh"

namespace jbs::attention {

using namespace sm90;

// Mirrors Config in jax_blockscale/backends/cuda/sm90/attention/flash.py, which explains each field.
struct FlashConfig {
  int keys, channels, consumers, stages, producer_registers;
  bool ping_pong;

  constexpr int queries() const { return 64 * consumers; }
};

// The three rings between the producer and the consumers.
template <FlashConfig C, class Mainloop>
struct Pipelines {
  using Queries = TmaPipeline<typename Mainloop::Queries, 1, 1>;
  using Keys = TmaPipeline<typename Mainloop::Keys, C.stages, 1>;
  using Values = TmaPipeline<typename Mainloop::Values, C.stages, 1>;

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
