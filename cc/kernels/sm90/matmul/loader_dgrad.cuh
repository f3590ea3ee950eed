// A `DgradLoader` fills the pipeline of a dgrad (common/matmul/dgrad_rows.cuh). A stage holds the activations as
// loader.cuh lays them out, the weight tiles, and their rows' multipliers. TMA brings all three.
#pragma once

#include "common/matmul/dgrad_rows.cuh"
#include "sm90/matmul/loader.cuh"

namespace jbs::sm90 {

// With `kHasGroups`, the multipliers differ from one scale group along N to the next.
template <Config C, class Decoder_, int kTerms_, bool kHasGroups>
struct DgradLoader {
  static_assert(C.swap_ab && C.cluster_blocks == 1);

  using Decoder = Decoder_;
  using Tile = typename Decoder::Tile;
  using Forward = Loader<C, Decoder, kTerms_, Scaling::kNone, Scaling::kRow, false, false, false>;
  static constexpr int kTerms = kTerms_, kMultiplierSets = kHasGroups ? C.block_n_tiles() : 1;

  struct Stage {
    ActivationTile<C.block_m> activations[Forward::kActivationTiles];
    Tile weights[C.block_k_tiles()][C.block_n_tiles()];
    Multipliers multipliers[C.block_k_tiles()][kMultiplierSets];
  };
  using Pipeline = TmaPipeline<Stage, C.stages, 1>;

  // The mainloop reads a stage through the next three functions.
  static const u8* activations(const Stage& stage, int tile_m, int wg_k) {
    return Forward::activations(stage, tile_m, wg_k);
  }
  static constexpr int activation_offset(int tile_m, int slice, int term) {
    return Forward::activation_offset(tile_m, /*k_tile=*/0, slice, term);
  }
  static const Multipliers& multipliers(const Stage& stage, int n_tile, int k_tile) {
    return stage.multipliers[k_tile][kHasGroups ? n_tile : 0];
  }

  const TensorMap* x;  // one map for each `tile_m`
  const Tile* tiles;
  DgradRows rows;

  // Fills a stage for each step of `work`. The whole producer warp calls it.
  __forceinline__ void load(typename Pipeline::Producer& pipeline, const Problem& problem, const Work& work) const {
    const CachePolicy policy = CachePolicy::choose(/*read_once=*/work.m_blocks == 1);
    const int tile_m_index = tile_m_index_for<C>(work.end_m - work.first_m), tile_m = tile_m_at<C>(tile_m_index);
    const FirstRow at = first_row_of<C>(problem, work, work.batch * problem.x_is_batched, tile_m);
    const int row_bytes = weight_bytes(work);
    const int bytes = tile_m * kXRowBytes + C.block_k_tiles() * row_bytes + sizeof(Stage::multipliers);
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step) {
      pipeline.produce(bytes, [&](Stage& stage, Barrier& barrier) {
        static_for<C.block_k_tiles()>([&](int k) {
          const int k_tile = k_tile_of(problem, step, k);
          load_bytes<1>(stage.weights[k], first_tile(problem, work, k_tile), row_bytes, barrier, policy);
          load_multipliers(stage.multipliers[k], problem, work, k_tile, barrier);
        });
        x[tile_m_index].load(stage.activations, {0, at.row, step * Forward::kActivationTiles, at.matrix}, barrier);
      });
    }
  }

  void prefetch_maps() const {
    static_for<C.tile_m_count()>([&](int i) { x[i].prefetch(); });
  }

  // Prefetches only the first step's weights into L2, while the first loads cannot start yet.
  void prefetch_weights(const Problem& problem, const Work& work, int) const {
    if (work.m_block != 0) return;
    static_for<C.block_k_tiles()>([&](int k) {
      prefetch_bytes(first_tile(problem, work, k_tile_of(problem, work.first_step, k)), weight_bytes(work));
    });
  }

 private:
  static constexpr int kXRowBytes = sizeof(Stage::activations) / C.block_m;

  // Returns the index along K of a step's tile `k`. Past the end of K the activations are zero, but stale shared memory
  // could decode to infinity, so the last tile is repeated.
  static int k_tile_of(const Problem& problem, int step, int k) {
    return min(step * C.block_k_tiles() + k, problem.k_tiles - 1);
  }

  // Returns the output tile's first weight tile at `k_tile`.
  const Tile* first_tile(const Problem& problem, const Work& work, int k_tile) const {
    return &tiles[rows.tile_index(problem, work.matrix, work.n_tile, k_tile)];
  }

  // Returns the bytes of the output tile's weights from there on. Tiles past the end of N keep what the stage held,
  // since the writer drops their results.
  int weight_bytes(const Work& work) const {
    return min(rows.shape.row_tiles - work.n_tile, C.block_n_tiles()) * sizeof(Tile);
  }

  void load_multipliers(Multipliers* to, const Problem& problem, const Work& work, int k_tile, Barrier& barrier) const {
    static_for<kMultiplierSets>([&](int i) {
      const Multipliers* from = rows.multipliers_of(problem, work.matrix, work.n_tile + i, k_tile);
      load_bytes<1>(&to[i], from, sizeof(Multipliers), barrier, CachePolicy::choose(/*read_once=*/false));
    });
  }
};

}  // namespace jbs::sm90
