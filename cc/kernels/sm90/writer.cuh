// Writers put a warpgroup's results in global memory. `write(work, channel_group, produce)` calls
// `produce(put)`, which hands over results as `put(tile, token, pair)`: the thread's two channels of one
// of the warpgroup's tiles, at a token counted from the start of the block.
#pragma once

#include "sm90/config.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

namespace jbs::sm90 {

// Straight from registers: the shortest path, and the one for any row length. Pairs are aligned only
// when the number of channels is even.
template <Config C, class Output, bool kEvenChannels>
struct DirectWriter {
  struct Staging {
    u64 unused[2];
  };

  Staging& staging;
  const TensorMap& map;
  Output* out;
  const Problem& problem;

  void write(const Work& work, int channel_group, auto produce) const {
    const int channel =
        (work.channel_tile + channel_group * C.group_tiles) * kTileChannels + Accumulator<C.tokens>::even_channel();
    Output* origin = out + (u64(work.batch) * problem.tokens + work.token) * problem.channels + channel;
    const int tokens_left = problem.tokens - work.token, channels_left = problem.channels - channel;
    produce([&](int tile, int token, Pair<float> result) {
      const int offset = tile * kTileChannels;
      Output* to = origin + u64(token) * u32(problem.channels) + offset;
      const Pair<Output> pair = narrow<Output>(result);
      if (token >= tokens_left || offset >= channels_left) return;
      if constexpr (kEvenChannels) {
        store(reinterpret_cast<Pair<Output>*>(to), pair);
      } else {
        to[0] = pair.even;
        if (offset + 1 < channels_left) to[1] = pair.odd;
      }
    });
  }

  void drain() const {}
};

// Through shared memory and the copy engine, which clips the edges and drains under the next tile's MMAs.
template <Config C, class Output>
struct StagedWriter {
  static_assert(sizeof(Output) == 2, "a token's row must be the 128 bytes that the swizzle spans");
  static_assert(C.parts() == 1, "a warpgroup must own whole tiles");

  struct alignas(1024) Staging {
    Pair<Output> tiles[C.channel_groups][C.group_tiles][C.tokens][kTileChannels / 2];
  };

  Staging& staging;
  const TensorMap& map;
  Output* out;
  const Problem& problem;

  void write(const Work& work, int channel_group, auto produce) const {
    auto& tiles = staging.tiles[channel_group];
    drain();
    sync_threads(1 + channel_group, kWarpgroupThreads);
    produce([&](int tile, int token, Pair<float> result) {
      const int column = Accumulator<C.tokens>::even_channel() / 2;
      store(&tiles[tile][token][column ^ ((token & 7) * 4)], narrow<Output>(result));
    });
    fence_for_copy_engine();
    sync_threads(1 + channel_group, kWarpgroupThreads);
    if (warpgroup_thread() != 0) return;
#pragma unroll
    for (int tile = 0; tile < C.group_tiles; ++tile) {
      const int channel = (work.channel_tile + channel_group * C.group_tiles + tile) * kTileChannels;
      map.store(tiles[tile], {channel, work.token, work.batch});
    }
  }

  // The staging memory must outlive the stores that read it.
  void drain() const {
    if (warpgroup_thread() == 0) wait_for_store_reads<0>();
  }
};

}  // namespace jbs::sm90
