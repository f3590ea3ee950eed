// What a stage of a ring holds, and how it is filled.
//
// A team is the warpgroups that take the same part of K. It has a ring to itself, and loads it too, so teams drift
// apart and one multiplies while another waits at its barrier.
#pragma once

#include "common/copies.cuh"
#include "common/matmul/patch.cuh"

namespace jbs::sm80 {

using namespace matmul;

// One float32 for each 128 of K and each `kRows` of a weight: [matrices, rows, groups].
template <int kRows>
struct GroupScales {
  const float* data;

  const float* of_channel(const Problem& problem, int matrix, int channel) const {
    const u32 rows = ceil_div(problem.channels, kRows), row = min(channel, problem.channels - 1) / u32(kRows);
    return data + (u64(matrix) * rows + row) * (problem.k_tiles / 2);
  }
};
struct NoGroupScales {};

// Each activation is the sum of `kTerms` values, whose tiles alternate along K.
template <Tiling C, class Decoder_, int kTerms_, class Scales>
struct Loader {
  using Decoder = Decoder_;
  using Tile = typename Decoder::Tile;
  static constexpr int kTerms = kTerms_;
  static constexpr bool kHasScales = !kSame<Scales, NoGroupScales>;

  struct Tiles {
    ActivationTile<C.tokens> activations[C.depth * kTerms];
    Tile weights[C.channel_tiles()][C.depth];
  };
  struct ScaledTiles {
    ActivationTile<C.tokens> activations[C.depth * kTerms];
    Tile weights[C.channel_tiles()][C.depth];
    float scales[C.channel_tiles()][C.depth][kTileChannels];
  };
  using Stage = Conditional<kHasScales, ScaledTiles, Tiles>;
  using Stages = Stage[C.stages];

  const bfloat16* x;
  const Tile* tiles;
  int x_tiles;  // along K. A weight may have one more, which is padding.
  Scales scales;

  class Ring;
};

template <Tiling C, class Decoder, int kTerms, class Scales>
class Loader<C, Decoder, kTerms, Scales>::Ring {
 public:
  __forceinline__ Ring(const Loader& loader, Stages& stages, const Patch<C>& patch)
      : stages_(stages), team_(patch.part), first_tile_(patch.channel_group * C.group_tiles) {
    const Problem& problem = patch.problem;
    const Work& work = patch.work;
    const int k_tile = (work.first_step * C.k_groups + team_) * C.depth;
    tiles_left_ = min(work.end_step * C.stage_tiles(), loader.x_tiles) - k_tile;
    steps_ = ceil_div(max(tiles_left_, 0), C.stage_tiles());

    // Past the last channel any will do: the writer drops those results.
    static_for<C.group_tiles>([&](int i) {
      const int row = min(work.channel_tile + first_tile_ + i, problem.channel_tiles() - 1);
      const Tile* first = loader.tiles + (u64(work.matrix) * problem.channel_tiles() + row) * problem.k_tiles + k_tile;
      weights_[i] = reinterpret_cast<const uint4*>(first) + warpgroup_thread();
      if constexpr (kHasScales) {
        scales_[i] =
            loader.scales.of_channel(problem, work.matrix, row * kTileChannels + warpgroup_thread() % kTileChannels);
      }
    });
    k_tile_ = k_tile, tokens_ = work.end_token - work.token, row_pieces_ = loader.x_tiles * kTerms * kRowPieces;
    const u64 row =
        u64(work.batch * problem.x_is_batched) * problem.tokens + work.token + team_thread() / kRowPieces % C.tokens;
    x_ = reinterpret_cast<const uint4*>(loader.x) + row * row_pieces_ + k_tile * kTerms * kRowPieces +
         threadIdx.x % kRowPieces;

#pragma unroll 1
    for (int stage = 0; stage < C.stages - 1; ++stage) load(stages_[stage]);
  }

  int steps() const { return steps_; }

  // The team's barrier also shows that all are done with the stage before, which is filled next.
  __forceinline__ Stage& acquire() {
    wait_for_copy_groups<C.stages - 2>();
    C.k_groups == 1 ? __syncthreads() : sync_threads(1 + team_, kThreads);
    previous_ = current_, current_ = current_ + 1 == C.stages ? 0 : current_ + 1;
    return stages_[current_];
  }
  __forceinline__ void refill() { load(stages_[previous_]); }

 private:
  static constexpr int kThreads = C.channel_groups * kWarpgroupThreads, kRowPieces = kPanelBytes / 16;
  static constexpr int kTilePieces = sizeof(Tile) / 16;

  static u32 team_thread() { return threadIdx.x % kThreads; }

  // Past the end of K, both operands are zeros.
  __forceinline__ void load(Stage& stage) {
    load_weights(stage);
    load_activations(stage);
    if constexpr (kHasScales) load_scales(stage);
    commit_copy_group();
    tiles_left_ -= C.stage_tiles();
  }

  __forceinline__ void load_weights(Stage& stage) {
    constexpr int kPieces = C.depth * kTilePieces;
    static_for<C.group_tiles>([&](int i) {
      const Anchor to = reinterpret_cast<uint4*>(stage.weights[first_tile_ + i]) + warpgroup_thread();
      static_for<ceil_div(kPieces, kWarpgroupThreads)>([&](int pass) {
        const u32 first = pass * kWarpgroupThreads, piece = first + warpgroup_thread();
        copy_piece_if(piece < kPieces, to + 16 * first, weights_[i] + first,
                      int(C.depth == 1 ? 0 : piece / kTilePieces) < tiles_left_);
      });
      weights_[i] += C.stage_tiles() * kTilePieces;
    });
  }

  // A pass takes some rows of one tile, or several whole tiles. Rows with no token keep what they held.
  __forceinline__ void load_activations(Stage& stage) {
    constexpr int kTiles = C.depth * kTerms, kRows = kThreads / kRowPieces;
    constexpr int kPassTiles = larger(kRows / C.tokens, 1), kTilePasses = ceil_div(C.tokens, kRows);
    static_assert(C.tokens % kRows == 0 || kRows % C.tokens == 0);
    const int own_row = team_thread() / kRowPieces % C.tokens, own_tile = team_thread() / kRowPieces / C.tokens;
    const Anchor to = stage.activations[own_tile].piece(own_row, threadIdx.x % kRowPieces);
    static_for<kTilePasses * ceil_div(kTiles, kPassTiles)>([&](int pass) {
      const int row = pass % kTilePasses * kRows, tile = pass / kTilePasses * kPassTiles;
      copy_piece_if(own_row + row < tokens_ && own_tile + tile < kTiles, to + (tile * C.tokens + row) * kPanelBytes,
                    x_ + u64(row) * row_pieces_ + (own_tile + tile) * kRowPieces,
                    (own_tile + tile) / kTerms < tiles_left_);
    });
    x_ += C.stage_tiles() * kTerms * kRowPieces;
  }

  // Each tile has a copy of its group's. Those past the end of K repeat one that exists.
  __forceinline__ void load_scales(Stage& stage) {
    static_assert(C.depth * kTileChannels <= kWarpgroupThreads);
    const int tile = warpgroup_thread() / kTileChannels;
    const u32 group = (k_tile_ + min(tile, tiles_left_ - 1)) / 2;
    static_for<C.group_tiles>([&](int i) {
      copy_float_if(tile < C.depth && tiles_left_ > 0, &stage.scales[first_tile_ + i][0][0] + warpgroup_thread(),
                    scales_[i] + group);
    });
    k_tile_ += C.stage_tiles();
  }

  Stages& stages_;
  const int team_, first_tile_;
  int current_ = C.stages - 1, previous_;
  int steps_, tokens_;
  u32 row_pieces_;
  // Of the next load.
  int k_tile_, tiles_left_;
  const uint4 *x_, *weights_[C.group_tiles];
  const float* scales_[C.group_tiles];
};

}  // namespace jbs::sm80
