// What a stage of a ring holds, and how it is filled.
//
// A team is the warpgroups that take the same part of K. It has a ring to itself, and loads it too, so teams drift
// apart and one multiplies while another waits at its barrier.
#pragma once

#include "sm80/matmul/loader_x.cuh"

namespace jbs::sm80 {

// One float32 for each 128 of K and each `kRows` of a weight: [matrices, rows, groups].
template <int kRows>
struct GroupScales {
  const float* data;

  const float* of_row(const Problem& problem, int matrix, int n) const {
    const u32 rows = ceil_div(problem.n, kRows), row = min(n, problem.n - 1) / u32(kRows);
    return data + (u64(matrix) * rows + row) * (problem.k_tiles / 2);
  }
};
struct NoGroupScales {};

// `Activations` has a `Stage`, and a `Stream` that fills one after another.
template <Tiling C, class Decoder_, class Activations_, class Scales>
struct Loader {
  using Decoder = Decoder_;
  using Activations = Activations_;
  using Tile = typename Decoder::Tile;
  static constexpr bool kHasScales = !kSame<Scales, NoGroupScales>;

  struct alignas(1024) Tiles {
    typename Activations::Stage activations;
    Tile weights[C.block_n_tiles()][C.wg_k_tiles];
  };
  struct alignas(1024) ScaledTiles {
    typename Activations::Stage activations;
    Tile weights[C.block_n_tiles()][C.wg_k_tiles];
    float scales[C.block_n_tiles()][C.wg_k_tiles][kTileN];
  };
  using Stage = Conditional<kHasScales, ScaledTiles, Tiles>;
  using Stages = Stage[C.stages];

  Activations x;
  const Tile* tiles;
  int x_tiles;  // along K. A weight may have one more, which is padding.
  Scales scales;

  class Pipeline;
};

template <Tiling C, class Decoder, class Activations, class Scales>
class Loader<C, Decoder, Activations, Scales>::Pipeline {
 public:
  __forceinline__ Pipeline(const Loader& loader, Stages& stages, const Subtile<C>& subtile)
      : stages_(stages), team_(subtile.partial_index), first_tile_(subtile.wg_n * C.wg_n_tiles) {
    const Problem& problem = subtile.problem;
    const Work& work = subtile.work;
    const int k_tile = (work.first_step * C.warpgroups_k + team_) * C.wg_k_tiles;
    tiles_left_ = min(work.end_step * C.block_k_tiles(), loader.x_tiles) - k_tile;
    steps_ = ceil_div(max(tiles_left_, 0), C.block_k_tiles());

    // Past the last channel any will do: the writer drops those results.
    static_for<C.wg_n_tiles>([&](int i) {
      const int row = min(work.n_tile + first_tile_ + i, problem.n_tiles() - 1);
      const Tile* first = loader.tiles + (u64(work.matrix) * problem.n_tiles() + row) * problem.k_tiles + k_tile;
      weights_[i] = reinterpret_cast<const uint4*>(first) + warpgroup_thread();
      if constexpr (kHasScales) {
        scales_[i] = loader.scales.of_row(problem, work.matrix, row * kTileN + warpgroup_thread() % kTileN);
      }
    });
    k_tile_ = k_tile;
    x_ = {loader.x, problem, work, k_tile, loader.x_tiles};

#pragma unroll 1
    for (int stage = 0; stage < C.stages - 1; ++stage) load(stages_[stage]);
  }

  int steps() const { return steps_; }

  // The team's barrier also shows that all are done with the stage before, which is filled next.
  __forceinline__ Stage& acquire() {
    wait_for_copy_groups<C.stages - 2>();
    C.warpgroups_k == 1 ? __syncthreads() : sync_threads(kTeamPipelineBarriers + team_, kTeamThreads<C>);
    previous_ = current_, current_ = current_ + 1 == C.stages ? 0 : current_ + 1;
    return stages_[current_];
  }
  __forceinline__ void refill() { load(stages_[previous_]); }

 private:
  static constexpr int kTileVectors = sizeof(Tile) / 16;

  // Past the end of K, both operands are zeros.
  __forceinline__ void load(Stage& stage) {
    load_weights(stage);
    x_.load(stage.activations, tiles_left_);
    if constexpr (kHasScales) load_scales(stage);
    commit_copy_group();
    tiles_left_ -= C.block_k_tiles();
  }

  __forceinline__ void load_weights(Stage& stage) {
    constexpr int kVectors = C.wg_k_tiles * kTileVectors;
    static_for<C.wg_n_tiles>([&](int i) {
      const SmemAddress to = reinterpret_cast<uint4*>(stage.weights[first_tile_ + i]) + warpgroup_thread();
      static_for<ceil_div(kVectors, kWarpgroupThreads)>([&](int pass) {
        const u32 first = pass * kWarpgroupThreads, vector = first + warpgroup_thread();
        copy_vector_if(vector < kVectors, to + 16 * first, weights_[i] + first,
                       int(C.wg_k_tiles == 1 ? 0 : vector / kTileVectors) < tiles_left_);
      });
      weights_[i] += C.block_k_tiles() * kTileVectors;
    });
  }

  // Each tile has a copy of its group's. Those past the end of K repeat one that exists.
  __forceinline__ void load_scales(Stage& stage) {
    static_assert(C.wg_k_tiles * kTileN <= kWarpgroupThreads);
    const int tile = warpgroup_thread() / kTileN;
    const u32 group = (k_tile_ + min(tile, tiles_left_ - 1)) / 2;
    static_for<C.wg_n_tiles>([&](int i) {
      copy_word_if(tile < C.wg_k_tiles && tiles_left_ > 0, &stage.scales[first_tile_ + i][0][0] + warpgroup_thread(),
                   scales_[i] + group);
    });
    k_tile_ += C.block_k_tiles();
  }

  Stages& stages_;
  const int team_, first_tile_;
  int current_ = C.stages - 1, previous_;
  int steps_;
  // Of the next load.
  int k_tile_, tiles_left_;
  typename Activations::Stream x_;
  const uint4* weights_[C.wg_n_tiles];
  const float* scales_[C.wg_n_tiles];
};

}  // namespace jbs::sm80
