// This file defines what a pipeline stage holds, and fills the stages with `cp.async`.
//
// A *team* is the warpgroups of a CTA that take the same part of K. Each team has a pipeline to itself, and both loads
// and multiplies. So teams drift apart, and one multiplies while another waits.
//
// There is no producer warp. In each step, a thread waits for its own copies into the stage, and then for the rest of
// its team at a barrier. That barrier shows both that the stage is full, and that the previous stage is free to refill.
#pragma once

#include "common/matmul/dgrad_rows.cuh"
#include "sm80/matmul/loader_x.cuh"

namespace jbs::sm80 {

// `GroupScales` are a weight's float32 scales, one for each `kRows` rows and each *group* of 128 of K. Their shape is
// [matrices, rows, groups].
template <int kRows>
struct GroupScales {
  const float* data;

  const float* of_row(const Problem& problem, int matrix, int n) const {
    const u32 rows = ceil_div(problem.n, kRows), row = min(n, problem.n - 1) / u32(kRows);
    return data + (u64(matrix) * rows + row) * (problem.k_tiles / 2);
  }
};
struct NoGroupScales {};

// A `Loader` points to both operands in global memory. `Activations` has a `Stage`, and a `Stream` that fills one such
// stage after another (loader_x.cuh). A dgrad has `DgradRows` as its `Scales`, and a stage's scales are then
// multipliers.
template <Tiling C, class Decoder_, class Activations_, class Scales>
struct Loader {
  using Decoder = Decoder_;
  using Activations = Activations_;
  using Tile = typename Decoder::Tile;
  static constexpr bool kIsDgrad = kSame<Scales, DgradRows>, kHasScales = !kIsDgrad && !kSame<Scales, NoGroupScales>;

  struct alignas(1024) Tiles {
    typename Activations::Stage activations;
    Tile weights[C.block_n_tiles()][C.wg_k_tiles];
  };
  struct alignas(1024) ScaledTiles {
    typename Activations::Stage activations;
    Tile weights[C.block_n_tiles()][C.wg_k_tiles];
    float scales[C.block_n_tiles()][C.wg_k_tiles][kTileN];
  };
  using Stage = Conditional<kHasScales || kIsDgrad, ScaledTiles, Tiles>;
  using Stages = Stage[C.stages];

  Activations x;
  const Tile* tiles;
  int x_tiles;  // x's tiles along K; a weight may have one more, which is padding
  Scales scales;

  class Pipeline;
};

// A `Pipeline` is one thread's view of its team's stages. Its constructor starts the loads of all stages but one.
template <Tiling C, class Decoder, class Activations, class Scales>
class Loader<C, Decoder, Activations, Scales>::Pipeline {
 public:
  __forceinline__ Pipeline(const Loader& loader, Stages& stages, const Subtile<C>& subtile)
      : stages_(stages), team_(subtile.partial_index), first_tile_(subtile.wg_n * C.wg_n_tiles) {
    // Find the team's range of K.
    const Problem& problem = subtile.problem;
    const Work& work = subtile.work;
    const int k_tile = (work.first_step * C.warpgroups_k + team_) * C.wg_k_tiles;
    tiles_left_ = min(work.end_step * C.block_k_tiles(), loader.x_tiles) - k_tile;
    steps_ = ceil_div(max(tiles_left_, 0), C.block_k_tiles());

    // Point at the operands. Past the end of N any weights will do, since the writer drops those results.
    static_for<C.wg_n_tiles>([&](int i) {
      const int row = min(work.n_tile + first_tile_ + i, problem.n_tiles() - 1);
      const Tile* first = loader.tiles + (u64(work.matrix) * problem.n_tiles() + row) * problem.k_tiles + k_tile;
      if constexpr (kIsDgrad) {
        first = loader.tiles + loader.scales.tile_index(problem, work.matrix, row, k_tile);
        const Multipliers* multipliers = loader.scales.multipliers_of(problem, work.matrix, row, 0);
        scales_[i] = reinterpret_cast<const float*>(multipliers) + warpgroup_thread() % kTileN;
        k_stride_ = loader.scales.shape.row_tiles * kTileVectors;
      }
      weights_[i] = reinterpret_cast<const uint4*>(first) + warpgroup_thread();
      if constexpr (kHasScales) {
        scales_[i] = loader.scales.of_row(problem, work.matrix, row * kTileN + warpgroup_thread() % kTileN);
      }
    });
    k_tile_ = k_tile;
    x_ = {loader.x, problem, work, k_tile, loader.x_tiles};

    // Start the first loads.
#pragma unroll 1
    for (int stage = 0; stage < C.stages - 1; ++stage) load(stages_[stage]);
  }

  int steps() const { return steps_; }

  // Waits for the next stage and returns it. The team's barrier also shows that every thread is done with the previous
  // stage, which `refill` then fills.
  __forceinline__ Stage& acquire() {
    wait_for_copy_groups<C.stages - 2>();
    C.warpgroups_k == 1 ? __syncthreads() : sync_threads(kTeamPipelineBarriers + team_, kTeamThreads<C>);
    previous_ = current_;
    current_ = current_ + 1 == C.stages ? 0 : current_ + 1;
    return stages_[current_];
  }
  __forceinline__ void refill() { load(stages_[previous_]); }

 private:
  static constexpr int kTileVectors = sizeof(Tile) / 16;

  // Starts the copies of the next step, as one `cp.async` group. Tiles past the end of K are zeros in both operands.
  __forceinline__ void load(Stage& stage) {
    kIsDgrad ? load_transposed_weights(stage) : load_weights(stage);
    x_.load(stage.activations, tiles_left_);
    if constexpr (kHasScales || kIsDgrad) load_scales(stage);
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

  // Copies a dgrad's weights, whose tiles along K are not adjacent.
  __forceinline__ void load_transposed_weights(Stage& stage) {
    static_for<C.wg_n_tiles * C.wg_k_tiles>([&](int j) {
      const int i = j / C.wg_k_tiles, k = j % C.wg_k_tiles;
      const SmemAddress to = reinterpret_cast<uint4*>(&stage.weights[first_tile_ + i][k]) + warpgroup_thread();
      static_for<ceil_div(kTileVectors, kWarpgroupThreads)>([&](int pass) {
        const u32 first = pass * kWarpgroupThreads;
        copy_vector_if(first + warpgroup_thread() < kTileVectors, to + 16 * first, weights_[i] + k * k_stride_ + first,
                       k < tiles_left_);
      });
    });
    static_for<C.wg_n_tiles>([&](int i) { weights_[i] += u64(C.block_k_tiles()) * k_stride_; });
  }

  // Gives each weight tile a copy of its group's scales, or in a dgrad its multipliers. Tiles past the end of K repeat
  // some that exist.
  __forceinline__ void load_scales(Stage& stage) {
    static_assert(C.wg_k_tiles * kTileN <= kWarpgroupThreads);
    const int tile = warpgroup_thread() / kTileN;
    const int k_tile = k_tile_ + min(tile, tiles_left_ - 1);
    const u32 offset = kIsDgrad ? k_tile * kTileN : k_tile / 2;
    static_for<C.wg_n_tiles>([&](int i) {
      copy_word_if(tile < C.wg_k_tiles && tiles_left_ > 0, &stage.scales[first_tile_ + i][0][0] + warpgroup_thread(),
                   scales_[i] + offset);
    });
    k_tile_ += C.block_k_tiles();
  }

  Stages& stages_;
  const int team_, first_tile_;
  int current_ = C.stages - 1, previous_;
  int steps_;
  u32 k_stride_;  // in a dgrad, the vectors from one tile to the next along K
  // The remaining members say where the next load starts.
  int k_tile_, tiles_left_;
  typename Activations::Stream x_;
  const uint4* weights_[C.wg_n_tiles];
  const float* scales_[C.wg_n_tiles];
};

}  // namespace jbs::sm80
