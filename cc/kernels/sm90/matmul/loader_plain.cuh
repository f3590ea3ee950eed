// A `PlainLoader` fills the pipeline of a matmul of two plain 16-bit operands, which TMA brings from the arrays as
// they lie in memory. The mainloop is mainloop_bf16.cuh.
//
// - In a dense or a ragged (M-grouped) matmul, x is [M, K], and each weight is [K, N] or [N, K].
// - In a segmented (K-grouped) matmul, x is [K, M] and the weight [K, N]. A segment may start and end at any row. TMA
//   clips only at the end of an axis, so both are mapped as overlapping windows of rows, and each step takes the window
//   that ends where it does. The rows after that are zeros in both operands, whatever the next segment holds.
#pragma once

#include "common/matmul/plain_tile.cuh"
#include "common/matmul/raster.cuh"
#include "common/pipeline/tma_pipeline.cuh"
#include "common/ptx/tma.cuh"
#include "sm90/matmul/config.cuh"

namespace jbs::sm90 {

// `Unscaled` takes the mainloop's place in the type of an epilogue, and tells it that there are no row scales to apply.
struct Unscaled {
  static constexpr float kAccScale = 1.f;
  static constexpr bool kScalesRows = true;
};

template <Config C, class Decoder_, bool kIsSegmented>
struct PlainLoader {
  static_assert(C.swap_ab && C.cluster_blocks == 1);
  static_assert(!kIsSegmented || (C.block_m % kTileN == 0 && C.block_k() == kTileK && !Decoder_::kIsKMajor));

  using Decoder = Decoder_;
  using Tile = typename Decoder::Tile;
  static constexpr int kTerms = 1;

  // In a segmented matmul, a tile of activations is a row of swizzle atoms, each of which is laid out as a `Tile`.
  struct Stage {
    ActivationTile<C.block_m> activations[C.block_k_tiles()];
    Tile weights[C.block_n_tiles()][C.block_k_tiles()];
  };
  using Pipeline = TmaPipeline<Stage, C.stages, 1>;

  // The mainloop reads a stage through the next three functions, as it does with `Loader`.
  static const void* activations(const Stage& stage, int, int wg_k) { return &stage.activations[wg_k * C.wg_k_tiles]; }
  static constexpr int activation_offset(int, int k_tile, int slice, int) {
    if (!kIsSegmented) return k_tile * sizeof(Stage::activations[0]) + slice * kSliceBytes;
    // The offset is added to a descriptor, so its upper half sets the distance between atoms, as `across_atoms` does.
    return 16 * slice * kSwizzleBytes | sizeof(Tile) << 16;
  }
  static auto tile_reader() {
    return [](const auto& stage, int n, int k) { return Decoder::load_fragment(stage.weights[n][k]); };
  }

  const TensorMap* x;  // one map for each `tile_m`
  const TensorMap* w;
  UnalignedSegments<C> segments;  // only in a segmented matmul

  // Fills a stage for each step of `work`. The whole producer warp calls it.
  __forceinline__ void load(typename Pipeline::Producer& pipeline, const Problem& problem, const Work& work) const {
    kIsSegmented ? load_segment(pipeline, problem, work) : load_rows(pipeline, problem, work);
  }

  // Returns a function of a stage, a step and a barrier, which starts the copies of that step's weights.
  auto weight_copier(const Problem& problem, const Work& work) const {
    const CachePolicy policy = CachePolicy::choose(/*read_once=*/work.m_blocks == 1);
    return [this, policy, &problem, &work](auto& stage, int step, Barrier& barrier) {
      for_each_box(problem, work, step, [&](int n_tile, int k_tile, int3 at) {
        w->load(&stage.weights[n_tile][k_tile], at, barrier, policy);
      });
    };
  }

  void prefetch_weight_map() const { w->prefetch(); }
  void prefetch_maps() const {
    prefetch_weight_map();
    static_for<C.tile_m_count()>([&](int i) { x[i].prefetch(); });
  }

  // Prefetches the weights of the first `steps` into L2, while the first loads cannot start yet. A single step is not
  // worth it, since a prefetch would wait for the tensor map as the loads do.
  void prefetch_weights(const Problem& problem, const Work& work, int steps) const {
    if (steps == 1 || work.m_block != 0) return;
    for (int step = work.first_step; step < min(work.first_step + steps, work.end_step); ++step) {
      for_each_box(problem, work, step, [&](int, int, int3 at) { w->prefetch(at); });
    }
  }

 private:
  // Calls `visit(n_tile, k_tile, coordinates)` for each weight tile of a step.
  static void for_each_box(const Problem& problem, const Work& work, int step, auto visit) {
    static_for<C.block_n_tiles() * C.block_k_tiles()>([&](int i) {
      const int n_tile = i / C.block_k_tiles(), k_tile = i % C.block_k_tiles();
      const int n = first_column(work.n_tile + n_tile, problem.n), k = step * C.block_k() + k_tile * kTileK;
      visit(n_tile, k_tile, Decoder::kIsKMajor ? int3{k, n, work.matrix} : int3{n, k, work.matrix});
    });
  }

  // In a ragged matmul, rows of x past the tile's end belong to other groups. They reach only results that the writer
  // drops.
  __forceinline__ void load_rows(typename Pipeline::Producer& pipeline, const Problem& problem,
                                 const Work& work) const {
    const auto copy_weights = weight_copier(problem, work);
    const int tile_m_index = tile_m_index_for<C>(work.end_m - work.first_m),
              x_batch = work.batch * problem.x_is_batched;
    const int bytes = tile_m_at<C>(tile_m_index) * C.block_k_tiles() * kSwizzleBytes + sizeof(Stage::weights);
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step) {
      const bool is_preloaded = pipeline.take_preloaded();
      pipeline.produce(bytes, [&](Stage& stage, Barrier& barrier) {
        if (!is_preloaded) copy_weights(stage, step, barrier);
        static_for<C.block_k_tiles()>([&](int k_tile) {
          const int3 at{step * C.block_k() + k_tile * kTileK, work.first_m, x_batch};
          x[tile_m_index].load(&stage.activations[k_tile], at, barrier);
        });
      });
    }
  }

  __forceinline__ void load_segment(typename Pipeline::Producer& pipeline, const Problem& problem,
                                    const Work& work) const {
    const int2 span = segments.span(work.batch);
#pragma unroll 1
    for (int start = span.x; start < span.y; start += kTileK) {
      const int end = min(start + kTileK, span.y), row = kTileK - (end - start);
      pipeline.produce(sizeof(Stage), [&](Stage& stage, Barrier& barrier) {
        static_for<C.block_n_tiles()>([&](int tile) {
          w->load(stage.weights[tile], int3{first_column(work.n_tile + tile, problem.n), row, end}, barrier);
        });
        static_for<C.block_m / kTileN>([&](int atom) {
          const int m = first_column(work.first_m / kTileN + atom, problem.m);
          x->load(stage.activations[0].rows[atom * kTileK], int3{m, row, end}, barrier);
        });
      });
    }
  }

  // Returns where a tile starts along an axis of the result. Tiles past the last repeat the last, since TMA is slow to
  // fill one with zeros, and the writer drops their results.
  static int first_column(int tile, int size) { return min(tile, (size - 1) / kTileN) * kTileN; }
};

}  // namespace jbs::sm90
