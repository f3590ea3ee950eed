// What a stage of the ring holds, and how the producer warp fills it.
#pragma once

#include "common/pipeline/tma_pipeline.cuh"
#include "common/ptx/tma.cuh"
#include "sm90/matmul/config.cuh"
#include "sm90/matmul/mainloop_exact.cuh"
#include "sm90/wgmma.cuh"

namespace jbs::sm90 {

constexpr int kGroupTiles = 2;  // K that shares a float32 scale: a group, of 128

// What shares one float32 scale of an operand. Mirrors Scaling in jax_blockscale/backends/cuda/sm90/matmul/mainloop.py.
enum class Scaling { kNone, kRow, kGroup, kBlock };

// [batch, rows, groups], with the last two in either order. A row of `kBlock` scales stands for 128.
struct Scales {
  struct Shape {
    int rows, groups, row_stride, group_stride;
  };

  const float* data;
  Shape shape;

  // Scales have no alignment that TMA could use. Rows from `end_row` on keep what they held, since their
  // results are dropped. Past the last group any will do.
  template <int kGroups, int kRows>
  void gather(float* to, int batch, int first_row, int end_row, int first_group) const {
    constexpr int kLanes = smaller(kRows, 32), kGroupsAtOnce = 32 % kLanes == 0 ? smaller(32 / kLanes, kGroups) : 1;
    const u32 lane = threadIdx.x % 32, row = kGroupsAtOnce > 1 ? lane % kLanes : lane;
    const u32 own_group = kGroupsAtOnce > 1 ? lane / kLanes : 0;
    const int rows = own_group < kGroupsAtOnce ? min(end_row - first_row, kRows) - row : 0;
    const float* matrix = data + u64(batch) * shape.rows * shape.groups;
    static_for<kGroups / kGroupsAtOnce>([&](int pass) {
      const u32 group = pass * kGroupsAtOnce + own_group;
      const u32 first =
          (first_row + row) * shape.row_stride + min(first_group + group, shape.groups - 1) * shape.group_stride;
      static_for<ceil_div(kRows, 32)>([&](int i) {
        copy_word_if(32 * i < rows, to + group * kRows + row + 32 * i, matrix + (first + 32 * i * shape.row_stride));
      });
    });
  }
};

// Scales are [group][token], then [group][row]. NVRTC miscompiles an empty member, so that case stands apart.
template <class Activations, class Weights, int kScales>
struct StageOf {
  Activations activations;
  Weights weights;
  float scales[kScales];
};
template <class Activations, class Weights>
struct StageOf<Activations, Weights, 0> {
  Activations activations;
  Weights weights;
};

// Each activation is the sum of `kTerms` values, whose tiles alternate along K. If `kIsXFolded`, fold_rows.cuh wrote
// them.
template <Config C, class Decoder_, int kTerms_, Scaling kX_, Scaling kW_, bool kIsXFolded_>
struct Loader {
  using Decoder = Decoder_;
  using Tile = typename Decoder::Tile;
  static constexpr int kTerms = kTerms_, kBlockM = C.block_m;
  static constexpr Scaling kX = kX_, kW = kW_;
  static constexpr bool kIsXFolded = kIsXFolded_;

  static constexpr int kActivationBytes = sizeof(typename Decoder::Activation);
  static constexpr int kActivationTiles = C.block_k_tiles() * kTerms * kActivationBytes / 2;
  static constexpr int kGroups = C.block_k_tiles() / kGroupTiles;
  static constexpr int kXScales = kX == Scaling::kNone ? 0 : C.block_m * (kX == Scaling::kRow ? 1 : kGroups);
  // The weight's row scales do not pass through the ring.
  static constexpr int kWeightRows = kW == Scaling::kGroup   ? C.block_n_tiles() * kTileN
                                     : kW == Scaling::kBlock ? C.block_n_tiles() / 2 + C.block_n_tiles() % 2
                                                             : 0;

  static constexpr int kScales = kXScales + kGroups * kWeightRows;

  using Stage =
      StageOf<ActivationTile<C.block_m>[kActivationTiles], Tile[C.block_n_tiles() * C.block_k_tiles()], kScales>;
  using Pipeline = TmaPipeline<Stage, C.stages, C.cluster_blocks, (kScales > 0)>;

  // A transposed MMA reads two neighbouring channel tiles as one.
  static constexpr int weight_index(int n_tile, int k_tile) {
    constexpr int kJoined = C.swap_ab ? 1 : 2;
    return (n_tile / kJoined * C.block_k_tiles() + k_tile) * kJoined + n_tile % kJoined;
  }

  // A warpgroup's tiles of activations. Those narrower than a stage has room for lie closer together.
  static const u8* activations(const Stage& stage, int tile_m, int wg_k) {
    return reinterpret_cast<const u8*>(stage.activations) +
           wg_k * (kActivationTiles / C.warpgroups_k) * tile_m * kSwizzleBytes;
  }

  // From their start, where the MMA finds a slice of one tile of K.
  static constexpr int activation_offset(int tile_m, int k_tile, int slice, int term) {
    const int byte = (k_tile * kTerms + term) * kTileK * kActivationBytes + slice * kSliceBytes;
    return byte / kSwizzleBytes * tile_m * kSwizzleBytes + byte % kSwizzleBytes;
  }

  const TensorMap* x;  // one for each width
  const Tile* tiles;
  const float* row_scales;
  Scales x_scales, w_scales;
  BlockScales x_blocks, w_blocks;

  // Returns the weight's row for a channel of one of the work's tiles. Past the last tile any will do.
  static int weight_row(const Problem& problem, const Work& work, int tile, int n) {
    return min(work.n_tile + tile, problem.n_tiles() - 1) * kTileN + n;
  }
  const float* row_scale(const Problem& problem, const Work& work, int tile, int n) const {
    const int row_tile = min(work.n_tile + tile, problem.n_tiles() - 1);
    return row_scales + (u64(work.matrix) * problem.n_tiles() + row_tile) * kTileN + n;
  }

  __forceinline__ void load(typename Pipeline::Producer& pipeline, const Problem& problem, const Work& work) const {
    const CachePolicy policy = CachePolicy::choose(/*read_once=*/work.m_blocks == 1 && C.cluster_blocks == 1);
    const int x_batch = work.batch * problem.x_is_batched;
    if constexpr (kX != Scaling::kNone) prefetch_row_scales(problem, work);
    u32 rows[kOwnRows];
    static_for<kOwnRows>([&](int i) { rows[i] = first_tile(problem, work, i); });
    const bool leads = u32(work.m_block) % 4 == 0;  // others share its weights
    const int tile_m_index = C.tile_m_index(work.end_m - work.first_m);
    const FirstRow at = first_row_of<C>(problem, work, x_batch, C.tile_m(tile_m_index));
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step) {
      const auto copy_tiles = [&](Stage& stage, Barrier& barrier) {
        load_weights(stage, rows, step * C.block_k_tiles(), problem.k_tiles, barrier, policy);
        x[tile_m_index].load(stage.activations, {0, at.row, step * kActivationTiles, at.matrix}, barrier);
        if (kPrefetches && leads) prefetch_step(rows, step + C.stages + 1, problem, work);
      };
      const auto copy_scales = [&](Stage& stage) {
        if constexpr (kXScales > 0) {
          x_scales.gather<kXScales / C.block_m, C.block_m>(&stage.scales[0], x_batch, work.first_m, work.end_m,
                                                           step * kGroups);
        }
        if constexpr (kWeightRows > 0) {
          const int row = kW == Scaling::kBlock ? work.n_tile / 2 : work.n_tile * kTileN;
          w_scales.gather<kGroups, kWeightRows>(&stage.scales[kXScales], work.matrix, row, w_scales.shape.rows,
                                                step * kGroups);
        }
      };
      pipeline.produce(C.tile_m(tile_m_index) * kXRowBytes + sizeof(Stage::weights), copy_tiles, copy_scales);
    }
  }

  // Something to do while the first loads have to wait. More than a step would hold those up.
  void prefetch_weights(const Problem& problem, const Work& work) const {
    u32 rows[kOwnRows];
    static_for<kOwnRows>([&](int i) { rows[i] = first_tile(problem, work, i); });
    if (work.m_block == 0) prefetch_step(rows, work.first_step, problem, work);
  }

 private:
  static constexpr int kXRowBytes = sizeof(Stage::activations) / C.block_m;
  // The ring of a large FP8 tile is too shallow to cover the latency of memory, but not that of L2.
  static constexpr bool kPrefetches = kX != Scaling::kNone && C.block_m * C.block_n_tiles() >= 512 && C.stages <= 3;

  // Blocks that share a weight each fetch a part of it for all.
  static_assert(C.block_n_tiles() % C.cluster_blocks == 0);
  static constexpr int kOwnRows = C.block_n_tiles() / C.cluster_blocks;
  static int first_own_row() { return blockIdx.x % C.cluster_blocks * kOwnRows; }

  // No card holds 2^32 tiles. Past the last channel any will do: the writer drops those results.
  static u32 first_tile(const Problem& problem, const Work& work, int own_row) {
    const int row = min(work.n_tile + first_own_row() + own_row, problem.n_tiles() - 1);
    return (u32(work.matrix) * problem.n_tiles() + row) * problem.k_tiles;
  }

  // A mainloop that folds them into the weights cannot start without them.
  void prefetch_row_scales(const Problem& problem, const Work& work) const {
    const int lane = threadIdx.x % 32, tile = min(work.n_tile + lane / 8 % C.block_n_tiles(), problem.n_tiles() - 1);
    prefetch_to_l1(row_scales + (u64(work.matrix) * problem.n_tiles() + tile) * kTileN + lane % 8 * 8);
  }

  void prefetch_step(const u32 (&rows)[kOwnRows], int step, const Problem& problem, const Work& work) const {
    const int k_tile = step * C.block_k_tiles();
    if (step >= work.end_step || k_tile + C.block_k_tiles() > problem.k_tiles) return;
    static_for<kOwnRows>([&](int i) { prefetch_bytes(&tiles[rows[i] + k_tile], C.block_k_tiles() * sizeof(Tile)); });
  }

  void load_weights(Stage& stage, const u32 (&rows)[kOwnRows], int k_tile, int k_tiles, Barrier& barrier,
                    CachePolicy policy) const {
    const auto load_rows = [&](int to, int from, int count) {
      static_for<kOwnRows>([&](int i) {
        load_bytes<C.cluster_blocks>(&stage.weights[weight_index(first_own_row() + i, to)], &tiles[rows[i] + from],
                                     count * sizeof(Tile), barrier, policy);
      });
    };
    if (C.swap_ab && k_tile + C.block_k_tiles() <= k_tiles) return load_rows(0, k_tile, C.block_k_tiles());
    // Past the end of K the activations are zero, but stale shared memory could decode to infinity. A prepared
    // tile does so only in a row that is NaN anyway, so the last one is repeated.
#pragma unroll(C.swap_ab ? 1 : C.block_k_tiles())
    for (int k = 0; k < C.block_k_tiles(); ++k) load_rows(k, min(k_tile + k, k_tiles - 1), 1);
  }
};

}  // namespace jbs::sm90
