// These types give the shape of Hopper's flash kernel, and what it holds in shared memory.
#pragma once

#include "sm90/attention/work_queue.cuh"
#include "sm90/wgmma.cuh"

namespace jbs::attention {

using namespace sm90;

// `FlashConfig` is the shape of a CTA. jax_blockscale/backends/cuda/sm90/attention/flash.py chooses it and explains
// each field.
struct FlashConfig {
  int keys, channels, consumers, stages, producer_registers;
  bool ping_pong;

  constexpr int queries() const { return 64 * consumers; }
};

// `Pipelines` has the three pipelines from the producer to the consumers. The queries have one stage, which is held for
// a whole work tile.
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
  WorkQueue work;

  void init(int producer_arrivals) {
    query_barriers.init(4 * C.consumers);
    key_barriers.init(4 * C.consumers, producer_arrivals);
    value_barriers.init(4 * C.consumers, producer_arrivals);
  }
};

}  // namespace jbs::attention
