// out = x @ w + bias on Hopper, assembled from a scheduler, a pipeline, a mainloop, an epilogue and a writer.
//
// A block is some consumer warpgroups and then the producer, of which one thread works. It runs ahead of the
// consumers, into the next output tile, as far as the ring allows.
#pragma once

#include "common/epilogue.cuh"
#include "sm90/mainloop.cuh"
#include "sm90/reduction.cuh"
#include "sm90/scheduler.cuh"
#include "sm90/writer.cuh"

namespace jbs::sm90 {

template <Config C, class Scheduler, class Mainloop, class Epilogue, class Writer>
struct Matmul {
  // A thread starts with an equal share of the SM's registers. Where its sums need more, consumers take most
  // of the producer's, which must then be a whole warpgroup.
  static constexpr bool kMovesRegisters = C.group_tiles * C.tokens > 128;
  static constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;
  static_assert(!kMovesRegisters || C.consumers() == 2);
  static constexpr int kThreads = C.consumers() * kWarpgroupThreads + (kMovesRegisters ? kWarpgroupThreads : 32);

  using Ring = typename Mainloop::Ring;
  using Sums = Accumulator<C.tokens>;

  struct Shared {
    typename Ring::Stages stages;
    typename Writer::Staging staging;
    typename Reduction<C>::Inbox inbox;
    typename Ring::Barriers barriers;
  };

  template <class Bias, class Output>
  __forceinline__ static void run(const TensorMap& x, const TensorMap& out_map, const typename Mainloop::Tile* tiles,
                                  const float* row_scales, const Bias* bias, Output* out, const Problem& problem) {
    extern __shared__ __align__(1024) u8 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const bool is_producer_warp = warp_index() == C.consumers() * 4;

    if (is_producer_warp && elect_one()) {
      x.prefetch();
      shared.barriers.init(C.consumers() * 4);
      shared.inbox.init();
      fence_barrier_init();
    }
    __syncthreads();
    // No block may send to another before that one's barriers exist. The matching wait is after the mainloop.
    if constexpr (C.split_k > 1) cluster_arrive();

    if (const int group = warpgroup_index(); group == C.consumers()) {
      if constexpr (kMovesRegisters) shrink_registers<kProducerRegisters>();
      if (is_producer_warp && elect_one()) {
        typename Ring::Producer ring{shared.stages, shared.barriers};
        Scheduler::for_each(problem, [&](const Work& work) { Mainloop::load(ring, x, tiles, problem, work); });
      }
    } else {
      if constexpr (kMovesRegisters) grow_registers<kConsumerRegisters>();
      consume(shared, Writer{shared.staging, out_map, out, problem}, row_scales, bias, problem, group);
    }
  }

 private:
  template <class Bias>
  __forceinline__ static void consume(Shared& shared, const Writer& writer, const float* row_scales, const Bias* bias,
                                      const Problem& problem, int group) {
    const int channel_group = group / C.k_groups, k_group = group % C.k_groups;
    typename Ring::Consumer ring{shared.stages, shared.barriers};

    Scheduler::for_each(problem, [&](const Work& work) {
      Epilogue epilogues[C.group_tiles];
#pragma unroll
      for (int tile = 0; tile < C.group_tiles; ++tile) {
        const int channel = (work.channel_tile + channel_group * C.group_tiles + tile) * kTileChannels;
        epilogues[tile] =
            Epilogue(row_scales + u64(work.batch) * problem.channel_tiles() * kTileChannels,
                     bias + u64(work.batch) * problem.channels, channel + Sums::even_channel(), problem.channels);
      }

      Sums sums[C.group_tiles];
      Mainloop::multiply(ring, sums, work, channel_group, k_group);

      if constexpr (C.split_k > 1) cluster_wait();
      writer.write(work, channel_group, [&](auto put) {
        const auto finish = [&](int tile, int quad, float4 total) {
          put(tile, Sums::first_token(quad), epilogues[tile]({total.x, total.y}));
          put(tile, Sums::first_token(quad) + 1, epilogues[tile]({total.z, total.w}));
        };
        Reduction<C>::reduce(shared.inbox, sums, channel_group, k_group, Scheduler::split_rank(), finish);
      });
    });
    writer.drain();
  }
};

}  // namespace jbs::sm90
