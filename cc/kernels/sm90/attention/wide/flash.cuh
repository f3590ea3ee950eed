// This is Hopper's kernel for heads of 512, latent or not, where a GQA group has many query rows. It takes 64 at a
// time.
//
// Their results fill the registers of two warpgroups, which take half of the channels each. The leader also multiplies
// the queries and keys, does the softmax, and hands the probabilities to the follower. A third warpgroup is the
// producer (loader.cuh). Shared memory has room for the queries and two tiles, which are two of latent keys, or else
// one of keys and one of values. The wgmma wrappers `multiply_keys` and `multiply_values` are in the generated source.
//
// Who waits on whom:
// - The producer waits until both consumers have released a tile, or the leader the queries, and then refills the
// stage.
// - A consumer waits for a stage to be full, and releases it once the MMAs that read it have finished.
// - The follower waits for each handoff, and the leader waits until the follower has read the one before.
#pragma once

#include "common/attention/softmax.cuh"
#include "sm90/attention/wide/loader.cuh"
#include "sm90/wgmma.cuh"

namespace jbs::attention {

using namespace sm90;

template <class T, Features F, int kProducerRegisters>
class WideFlashAttention {
  static constexpr int kChannels = F.value_size / 2, kKeySlices = kWideTile / 16;
  // Each warpgroup starts with 168 registers for a thread, and the consumers share those that the producer gives up.
  static constexpr int kFollowerRegisters = 184, kLeaderRegisters = 3 * 168 - kFollowerRegisters - kProducerRegisters;

  using Tile = SmemTile<kWideTile, F.head_size>;

  // A `Handoff` goes from each thread of the leader to the same thread of the follower. For each tile it has the
  // probabilities and the factors by which to rescale, and after the last it has the row maxima and sums.
  struct Handoff {
    Fragment probabilities[kKeySlices][kWarpgroupThreads];
    Vector<float, 4> by_quad[kWarpgroupThreads / 4];
  };

  using Queries = TmaPipeline<Tile, 1, 1>;
  using Tiles = TmaPipeline<Tile, 2, 1>;
  using Handoffs = TmaPipeline<Handoff, 1, 1>;

 public:
  struct Shared {
    typename Queries::Stages queries;
    typename Tiles::Stages tiles;
    typename Handoffs::Stages handoffs;
    typename Queries::Barriers query_barriers;
    typename Tiles::Barriers tile_barriers;
    typename Handoffs::Barriers handoff_barriers;
  };

  __forceinline__ static void run(const auto& grid, const auto& loader) {
    extern __shared__ __align__(1024) u8 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    if (threadIdx.x == 0) {
      shared.query_barriers.init(4, loader.kArrivals);
      shared.tile_barriers.init(8, loader.kArrivals);
      shared.handoff_barriers.init(4, 4);
      fence_barrier_init();
    }
    __syncthreads();

    if (const int group = warpgroup_index(); group == 0) {
      grow_registers<kLeaderRegisters>();
      lead(shared, grid);
    } else if (group == 1) {
      grow_registers<kFollowerRegisters>();
      follow(shared, grid);
    } else {
      shrink_registers<kProducerRegisters>();
      typename Queries::Producer queries{shared.queries, shared.query_barriers};
      typename Tiles::Producer tiles{shared.tiles, shared.tile_barriers};
      grid.for_each([&](const auto& work) __attribute__((always_inline)) { loader.load(queries, tiles, work); });
    }
  }

 private:
  __forceinline__ static void lead(Shared& shared, const auto& grid) {
    typename Queries::Consumer queries{shared.queries, shared.query_barriers};
    typename Tiles::Consumer tiles{shared.tiles, shared.tile_barriers};
    typename Handoffs::Producer handoffs{shared.handoffs, shared.handoff_barriers};

    grid.for_each([&](const auto& work) __attribute__((always_inline)) {
      const decltype(work.query_row(0)) rows[] = {work.query_row(fragment_row()), work.query_row(fragment_row() + 8)};
      Softmax16Bit<F, kWideTile, kChannels, T> softmax;
      auto& p = softmax.p;
      const Tile& query_tile = acquire(queries);
#pragma unroll 1
      for (int first = work.chunk.keys.start; first < work.chunk.keys.end; first += kWideTile) {
        const Tile& key_tile = acquire(tiles);
        compute_scores(p.scores, query_tile, key_tile);
        if constexpr (!F.is_latent) tiles.release_current();
        p.exponentiate(rows, first);
        softmax.cast();
        handoffs.write([&](Handoff& handoff) {
          static_for<kKeySlices>(
              [&](int i) { store_vector(&handoff.probabilities[i][warpgroup_thread()], p.operand[i][0]); });
          handoff.by_quad[warpgroup_thread() / 4] = {p.rescale[0], p.rescale[1], float(p.needs_rescale)};
        });
        add_values(softmax.out, p.operand, F.is_latent ? key_tile : acquire(tiles), 0);
        tiles.release_current();
      }
      queries.release_current();

      const Vector<float, 4> ends{softmax.final_max(0), softmax.final_max(1), softmax.final_sum(0),
                                  softmax.final_sum(1)};
      handoffs.write([&](Handoff& handoff) { handoff.by_quad[warpgroup_thread() / 4] = ends; });
      write(grid, work, softmax.out, ends, 0);
    });
  }

  __forceinline__ static void follow(Shared& shared, const auto& grid) {
    typename Tiles::Consumer tiles{shared.tiles, shared.tile_barriers};
    typename Handoffs::Consumer handoffs{shared.handoffs, shared.handoff_barriers};

    grid.for_each([&](const auto& work) __attribute__((always_inline)) {
      Accumulator<kChannels> out{};
#pragma unroll 1
      for (int first = work.chunk.keys.start; first < work.chunk.keys.end; first += kWideTile) {
        if constexpr (!F.is_latent) {  // the follower has no use for keys
          tiles.acquire();
          tiles.release_current();
        }
        const Tile& value_tile = acquire(tiles);
        const Handoff& handoff = handoffs.acquire();
        Fragment probabilities[kKeySlices][1];
        static_for<kKeySlices>(
            [&](int i) { probabilities[i][0] = load_shared(handoff.probabilities[i][warpgroup_thread()]); });
        const auto rescale = load_vector<Vector<float, 4>>(&handoff.by_quad[warpgroup_thread() / 4]);
        handoffs.release_current();
        if (__any_sync(~0u, rescale[2] != 0)) {
          static_for<kChannels / 2>([&](int i) { out.values[i] *= rescale[half_of(i)]; });
        }
        add_values(out, probabilities, value_tile, 1);
        tiles.release_current();
      }

      const auto ends = load_vector<Vector<float, 4>>(&handoffs.acquire().by_quad[warpgroup_thread() / 4]);
      handoffs.release_current();
      write(grid, work, out, ends, 1);
    });
  }

  // Waits for a tile. The producer does not wait for its copies, so it cannot fence them for the MMAs itself.
  static const Tile& acquire(auto& pipeline) {
    const Tile& tile = pipeline.acquire();
    fence_async_proxy();
    return tile;
  }

  __forceinline__ static void compute_scores(Accumulator<kWideTile>& scores, const Tile& queries, const Tile& keys) {
    Descriptor a(&queries), b(&keys);
    hold(a.start);  // or else the queries' descriptors are computed once, and take more registers than there are
    pin(scores);
    begin_mma_group();
    static_for<F.head_size / 16>([&](auto slice) {
      multiply_keys<slice != 0>(scores, a.swizzled(Tile::slice_offset(slice)), b.swizzled(Tile::slice_offset(slice)));
    });
    commit_mma_group();
    wait_for_mma_groups<0>();
    pin(scores);
  }

  // Adds the probabilities times one `half` of the values' channels to `out`.
  __forceinline__ static void add_values(Accumulator<kChannels>& out, Fragment (&probabilities)[kKeySlices][1],
                                         const Tile& values, int half) {
    const Descriptor b(&values.atoms[half * kChannels / 64]);
    const auto pin_all = [&] {
      pin(out);
      static_for<kKeySlices>([&](int i) { pin(probabilities[i][0]); });
    };
    pin_all();
    begin_mma_group();
    static_for<kKeySlices>([&](int i) {
      multiply_values<true>(out, probabilities[i][0], b.across_atoms(16 * i, sizeof(values.atoms[0])));
    });
    commit_mma_group();
    wait_for_mma_groups<0>();
    pin_all();
  }

  // Stores one `half` of the channels. `ends` has the maxima of this thread's two rows, and then their sums.
  __forceinline__ static void write(const auto& grid, const auto& work, Accumulator<kChannels>& out,
                                    Vector<float, 4> ends, int half) {
    // Neighbouring lanes trade pairs, so that each has four adjacent channels of every other n8 fragment.
    const bool is_odd = threadIdx.x % 2;
    static_for<kChannels / 4>([&](int i) {
      float &first = out.values[i / 4 * 8 + i % 4], &second = out.values[i / 4 * 8 + 4 + i % 4];
      const float given = __shfl_xor_sync(~0u, is_odd ? first : second, 1);
      first = is_odd ? given : first;
      second = is_odd ? second : given;
    });
    const auto vector = [&](int i) { return half * kChannels / 4 + 4 * i + 2 * is_odd + threadIdx.x % 4 / 2; };
    static_for<2>([&](int row) {
      const auto channels = [&](int i) {
        const float* own = &out.values[8 * i + 2 * row];
        return Vector<float, 4>{own[0], own[1], own[4], own[5]};
      };
      grid.template write<kChannels / 16>(work, fragment_row() + 8 * row, ends[row], ends[2 + row], vector, channels);
    });
  }
};

}  // namespace jbs::attention
