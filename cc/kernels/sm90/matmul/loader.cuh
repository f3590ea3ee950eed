// This file defines what a pipeline stage of Hopper's matmul holds, and how the producer warp fills it.
//
// A stage holds one step of K: the swizzled activations and the prepared weight tiles, which TMA brings, and their
// float32 scales, which the lanes bring by `cp.async` unless they suit TMA too. Only the weight's row scales stay in
// global memory. In a cluster that shares its weights, each CTA loads a part of them and multicasts it to all.
//
// A *scale group* is the 128 of K that share a float32 scale.
#pragma once

#include "common/pipeline/tma_pipeline.cuh"
#include "common/ptx/tma.cuh"
#include "sm90/matmul/config.cuh"
#include "sm90/wgmma.cuh"

namespace jbs::sm90 {

constexpr int kGroupTiles = 2;  // weight tiles along K in a scale group

// A `Scaling` says what shares one float32 scale of an operand: a row, a scale group of a row, or a scale group of 128
// rows. The generated source names a value from `Scaling` in jax_blockscale/backends/cuda/sm90/matmul/formats.py.
enum class Scaling { kNone, kRow, kGroup, kBlock };

// `Scales` is an operand's float32 scales: [batch, rows, groups], with the last two axes in either order. Under
// `Scaling::kBlock`, one row of scales stands for 128 rows of the operand.
struct Scales {
  struct Shape {
    int rows, groups, row_stride, group_stride;
  };

  const float* data;
  Shape shape;

  // Copies `kGroups` by `kRows` scales to a stage. It uses `cp.async`, which needs no alignment.
  // Rows from `end_row` on keep what the stage held, since their results are dropped. Groups past the last repeat
  // the last.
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

  // Copies one group's scales of `count` rows by TMA. The rows must be innermost, and lie in whole vectors of four.
  void load(float* to, int batch, int first_row, int count, int group, Barrier& barrier) const {
    const float* from = data + (u64(batch) * shape.groups + group) * shape.rows + first_row;
    if (count > 0) load_bytes<1>(to, from, count * sizeof(float), barrier, CachePolicy::choose(/*read_once=*/false));
  }
};

// `BlockScales` is the E8M0 scales of an operand that an earlier kernel has turned into E4M3: [batch, blocks, rows].
// Only those of deep rows are written, and only the exact loop reads them (mainloop_exact.cuh).
struct BlockScales {
  struct Shape {
    int rows, blocks;
  };

  const u8* data;
  Shape shape;

  // Returns a block's scale. Blocks past the last repeat the last, since the activations are zero there.
  float at(int batch, int row, int block) const {
    return widen(float8_e8m0fnu{data[(u64(batch) * shape.blocks + min(block, shape.blocks - 1)) * shape.rows + row]});
  }
};

// A `StageOf` is one pipeline stage. Its scales are x's as [group][m], and then the weight's as [group][row]. NVRTC
// miscompiles an empty member, so a stage with no scales is a specialization.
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

// A `Loader` holds the operands' addresses, and the layout of a stage. Each activation is the sum of `kTerms` values,
// whose tiles alternate along K. `kX` and `kW` are the scalings of x and of the weight. With `kIsXFolded`,
// an earlier kernel has folded the activations, so x may have deep rows. With `kScalesSegments`, each segment of a
// K-grouped matmul has row scales of its own, in both operands. With `kScalesSuitTma`, both have a scale for each
// group, which `Scales::load` can bring.
template <Config C, class Decoder_, int kTerms_, Scaling kX_, Scaling kW_, bool kIsXFolded_, bool kScalesSegments,
          bool kScalesSuitTma>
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
  // `kWeightRows` counts the weight's scales for each group of a stage. Its row scales do not pass through the
  // pipeline.
  static constexpr int kWeightRows = kW == Scaling::kGroup   ? C.block_n_tiles() * kTileN
                                     : kW == Scaling::kBlock ? C.block_n_tiles() / 2 + C.block_n_tiles() % 2
                                                             : 0;

  static constexpr int kScales = kXScales + kGroups * kWeightRows;

  using Stage =
      StageOf<ActivationTile<C.block_m>[kActivationTiles], Tile[C.block_n_tiles() * C.block_k_tiles()], kScales>;
  using Pipeline = TmaPipeline<Stage, C.stages, C.cluster_blocks, (kScales > 0 && !kScalesSuitTma)>;
  static_assert(!kScalesSuitTma || (kX == Scaling::kGroup && kW == Scaling::kGroup && kGroups == 1));

  // Returns a weight tile's index in a stage. Without `swap_ab`, one MMA reads two tiles that are adjacent along N, so
  // those lie together.
  static constexpr int weight_index(int n_tile, int k_tile) {
    constexpr int kJoined = C.swap_ab ? 1 : 2;
    return (n_tile / kJoined * C.block_k_tiles() + k_tile) * kJoined + n_tile % kJoined;
  }

  // Returns a function of a stage and of a weight tile's place in it, which gives what this thread decodes of that
  // tile. The whole warp must call both.
  static auto tile_reader() {
    return [](const auto& stage, int n_tile, int k_tile) {
      return stage.weights[weight_index(n_tile, k_tile)].load_fragment(warpgroup_thread());
    };
  }

  // Returns where the activations of the warpgroups at `wg_k` start. Tiles of a `tile_m` below `block_m` lie closer
  // together.
  static const u8* activations(const auto& stage, int tile_m, int wg_k) {
    return reinterpret_cast<const u8*>(stage.activations) +
           wg_k * (kActivationTiles / C.warpgroups_k) * tile_m * kSwizzleBytes;
  }

  // Returns where, from that start, an MMA finds one slice of one tile of K.
  static constexpr int activation_offset(int tile_m, int k_tile, int slice, int term) {
    const int byte = (k_tile * kTerms + term) * kTileK * kActivationBytes + slice * kSliceBytes;
    return byte / kSwizzleBytes * tile_m * kSwizzleBytes + byte % kSwizzleBytes;
  }

  const TensorMap* x;  // one map for each `tile_m`
  const Tile* tiles;
  const float* row_scales;
  Scales x_scales, w_scales;
  BlockScales x_blocks, w_blocks;

  // Returns the weight's row at `n` in one of the output tile's weight tiles. Tiles past the last repeat the last.
  static int weight_row(const Problem& problem, const Work& work, int tile, int n) {
    return min(work.n_tile + tile, problem.n_tiles() - 1) * kTileN + n;
  }
  const float* row_scale(const Problem& problem, const Work& work, int tile, int n) const {
    const int row_tile = min(work.n_tile + tile, problem.n_tiles() - 1);
    return row_scales + (u64(kScalesSegments ? work.batch : work.matrix) * problem.n_tiles() + row_tile) * kTileN + n;
  }

  // Fills a stage for each step of `work`. The whole producer warp calls it.
  __forceinline__ void load(typename Pipeline::Producer& pipeline, const Problem& problem, const Work& work) const {
    const auto copy_weights = weight_copier(problem, work);
    const int x_batch = work.batch * problem.x_is_batched;
    if constexpr (kX != Scaling::kNone) prefetch_row_scales(problem, work);
    const Rows rows = first_tiles(problem, work);
    const bool leads = u32(work.m_block) % 4 == 0;  // one in four of the tiles that share weights prefetches them
    const int tile_m_index = tile_m_index_for<C>(work.end_m - work.first_m);
    const FirstRow at = first_row_of<C>(problem, work, x_batch, tile_m_at<C>(tile_m_index));
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step) {
      const bool is_preloaded = pipeline.take_preloaded();
      const auto copy_tiles = [&](Stage& stage, Barrier& barrier) {
        if (!is_preloaded) copy_weights(stage, step, barrier);
        x[tile_m_index].load(stage.activations, {0, at.row, step * kActivationTiles, at.matrix}, barrier);
        if (kPrefetches && leads) prefetch_step(rows, step + C.stages + 1, problem, work);
      };
      const auto copy_scales = [&](Stage& stage) {
        if constexpr (kXScales > 0) {
          x_scales.gather<kXScales / C.block_m, C.block_m>(&stage.scales[0], kScalesSegments ? work.batch : x_batch,
                                                           work.first_m, work.end_m, step * kGroups);
        }
        if constexpr (kWeightRows > 0) {
          const int row = kW == Scaling::kBlock ? work.n_tile / 2 : work.n_tile * kTileN;
          w_scales.gather<kGroups, kWeightRows>(&stage.scales[kXScales], work.matrix, row, w_scales.shape.rows,
                                                step * kGroups);
        }
      };
      const int tile_bytes = tile_m_at<C>(tile_m_index) * kXRowBytes + sizeof(Stage::weights);
      if constexpr (kScalesSuitTma) {
        const int first_n = work.n_tile * kTileN;
        const int m = max(min(work.end_m - work.first_m, C.block_m), 0), n = min(problem.n - first_n, kWeightRows);
        pipeline.produce(tile_bytes + (m + n) * sizeof(float), [&](Stage& stage, Barrier& barrier) {
          x_scales.load(&stage.scales[0], x_batch, work.first_m, m, step, barrier);
          w_scales.load(&stage.scales[kXScales], work.matrix, first_n, n, step, barrier);
          copy_tiles(stage, barrier);
        });
      } else {
        pipeline.produce(tile_bytes, copy_tiles, copy_scales);
      }
    }
  }

  // Returns a function of a stage, a step and a barrier, which starts the copies of that step's weights.
  auto weight_copier(const Problem& problem, const Work& work) const {
    const CachePolicy policy = CachePolicy::choose(/*read_once=*/work.m_blocks == 1 && C.cluster_blocks == 1);
    return [this, policy, rows = first_tiles(problem, work), &problem](auto& stage, int step, Barrier& barrier) {
      load_weights(stage, rows, step * C.block_k_tiles(), problem.k_tiles, barrier, policy);
    };
  }

  void prefetch_weight_map() const {}
  void prefetch_maps() const {
    static_for<C.tile_m_count()>([&](int i) { x[i].prefetch(); });
  }

  // Prefetches the weights of the first `steps` into L2, while the first loads cannot start yet.
  void prefetch_weights(const Problem& problem, const Work& work, int steps) const {
    if (work.m_block != 0) return;
    for (int i = 0; i < steps; ++i) prefetch_step(first_tiles(problem, work), work.first_step + i, problem, work);
  }

 private:
  static constexpr int kXRowBytes = sizeof(Stage::activations) / C.block_m;
  // A large FP8 tile has too few stages to cover the latency of memory, but enough for that of L2.
  static constexpr bool kPrefetches = kX != Scaling::kNone && C.block_m * C.block_n_tiles() >= 512 && C.stages <= 3;

  // Each CTA of a cluster loads `kOwnRows` rows of weight tiles for all of them.
  static_assert(C.block_n_tiles() % C.cluster_blocks == 0);
  static constexpr int kOwnRows = C.block_n_tiles() / C.cluster_blocks;
  static int first_own_row() { return blockIdx.x % C.cluster_blocks * kOwnRows; }

  using Rows = Vector<u32, kOwnRows>;

  // Returns the index of the first tile in each of those rows, which fits in 32 bits on any card. Rows past the last
  // repeat the last, and the writer drops their results.
  static Rows first_tiles(const Problem& problem, const Work& work) {
    Rows rows;
    static_for<kOwnRows>([&](int i) {
      const int row = min(work.n_tile + first_own_row() + i, problem.n_tiles() - 1);
      rows[i] = (u32(work.matrix) * problem.n_tiles() + row) * problem.k_tiles;
    });
    return rows;
  }

  // Prefetches the weight's row scales, without which a mainloop that folds cannot start.
  void prefetch_row_scales(const Problem& problem, const Work& work) const {
    const int lane = threadIdx.x % 32;
    prefetch_to_l1(row_scale(problem, work, lane / 8 % C.block_n_tiles(), lane % 8 * 8));
  }

  void prefetch_step(const Rows& rows, int step, const Problem& problem, const Work& work) const {
    const int k_tile = step * C.block_k_tiles();
    if (step >= work.end_step || k_tile + C.block_k_tiles() > problem.k_tiles) return;
    static_for<kOwnRows>([&](int i) { prefetch_bytes(&tiles[rows[i] + k_tile], C.block_k_tiles() * sizeof(Tile)); });
  }

  void load_weights(auto& stage, const Rows& rows, int k_tile, int k_tiles, Barrier& barrier,
                    CachePolicy policy) const {
    const auto load_rows = [&](int to, int from, int count) {
      static_for<kOwnRows>([&](int i) {
        load_bytes<C.cluster_blocks>(&stage.weights[weight_index(first_own_row() + i, to)], &tiles[rows[i] + from],
                                     count * sizeof(Tile), barrier, policy);
      });
    };
    if (C.swap_ab && k_tile + C.block_k_tiles() <= k_tiles) return load_rows(0, k_tile, C.block_k_tiles());
    // Past the end of K the activations are zero, but stale shared memory could decode to infinity. A prepared tile
    // does so only in a row that is NaN anyway, so the last tile is repeated.
#pragma unroll(C.swap_ab ? 1 : C.block_k_tiles())
    for (int k = 0; k < C.block_k_tiles(); ++k) load_rows(k, min(k_tile + k, k_tiles - 1), 1);
  }
};

}  // namespace jbs::sm90
