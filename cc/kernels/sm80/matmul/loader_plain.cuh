// A `PlainLoader` fills the pipeline of a grouped matmul of two bfloat16 operands, from the arrays as they lie in
// memory. The whole CTA is one team, which waits as loader.cuh describes.
//
// - In a ragged (M-grouped) matmul, x is [M, K], and each weight is [K, N] or, in a dgrad, [N, K].
// - In a segmented (K-grouped) matmul, x is [K, M] and the weight [K, N]. A segment may start and end at any row.
//
// Whatever lies outside the output tile or its range of K is not read, and is zero in the stage.
#pragma once

#include "common/epilogue/subtile.cuh"
#include "common/matmul/plain_tile.cuh"
#include "common/matmul/raster.cuh"

namespace jbs::sm80 {

using namespace matmul;

// `Matrices` are [matrices, rows, columns] in global memory. A row is a multiple of 16 bytes, and any padding is zero.
struct Matrices {
  struct Shape {
    int rows, columns;
  };

  const bfloat16* data;
  Shape shape;
};

// A `PlainStream` is one thread's position in an operand, which each `load` moves on by a step. A stage takes `kExtent`
// of its M or N. Unless the operand is K-major, each 64 of those are a swizzle atom with a row for each k.
template <int kThreads, int kExtent, bool kIsKMajor>
class PlainStream {
 public:
  PlainStream() = default;
  // Starts at `k`, and takes the M or N from `first` up to `end`.
  __forceinline__ PlainStream(const Matrices& matrices, u64 matrix, int first, int end, int k)
      : stride_(matrices.shape.columns), extent_(end - first - (kIsKMajor ? own_row() : own_column())) {
    const u64 row = matrix * matrices.shape.rows + (kIsKMajor ? first : k) + own_row();
    next_ = matrices.data + row * stride_ + (kIsKMajor ? k : first) + own_column();
  }

  // Starts this thread's copies for the next stage, from whose start `k_left` of K remain.
  __forceinline__ void load(ActivationTile<kExtent>& tile, int k_left) {
    const SmemAddress to = tile.vector_at(own_row(), threadIdx.x % kRowVectors);
    static_for<kExtent / kPassRows>([&](int pass) {
      const int line = pass * kPassRows, row = kIsKMajor ? line : line % kTileK, column = line - row;
      const bool exists =
          kIsKMajor ? row < extent_ && own_column() < k_left : column < extent_ && own_row() + row < k_left;
      copy_vector_if(true, to + line * kSwizzleBytes, next_ + u64(row) * stride_ + column, exists);
    });
    next_ += kIsKMajor ? kTileK : u64(kTileK) * stride_;
  }

 private:
  static constexpr int kRowVectors = kSwizzleBytes / 16, kPassRows = kThreads / kRowVectors;
  static_assert(kExtent % (kIsKMajor ? kPassRows : kTileN) == 0);

  static int own_row() { return threadIdx.x / kRowVectors; }
  static int own_column() { return threadIdx.x % kRowVectors * 8; }

  u32 stride_;
  int extent_;  // the M or N from this thread's first to the end
  const bfloat16* next_;
};

template <Tiling C, class Decoder_>
struct PlainLoader {
  static_assert(C.block_k_tiles() == 1);

  using Decoder = Decoder_;
  static constexpr int kBlockN = C.block_n_tiles() * kTileN;

  struct Stage {
    ActivationTile<C.block_m> activations;
    ActivationTile<kBlockN> weights;

    const auto& weight_tile(int index) const { return reinterpret_cast<const Decoder::Tile*>(&weights)[index]; }
  };
  using Stages = Stage[C.stages];

  Matrices x, w;
  UnalignedSegments<C> segments;  // only in a segmented matmul

  class Pipeline;
};

// A `Pipeline` is one thread's view of the stages. Its constructor starts the loads of all stages but one.
template <Tiling C, class Decoder>
class PlainLoader<C, Decoder>::Pipeline {
 public:
  __forceinline__ Pipeline(const PlainLoader& loader, Stages& stages, const Subtile<C>& subtile) : stages_(stages) {
    const Work& work = subtile.work;
    const int whole_k = Decoder::kIsKMajor ? loader.w.shape.columns : loader.w.shape.rows;
    const int2 span = C.is_ragged() ? int2{0, whole_k} : loader.segments.span(work.batch);
    const int k = span.x + work.first_step * kTileK;
    k_left_ = min(span.y - k, (work.end_step - work.first_step) * kTileK);
    x_ = {loader.x, u64(work.batch * subtile.problem.x_is_batched), work.first_m, work.end_m, k};
    w_ = {loader.w, u64(work.matrix), work.n_tile * kTileN, subtile.problem.n, k};
#pragma unroll 1
    for (int stage = 0; stage < C.stages - 1; ++stage) load(stages_[stage]);
  }

  // Waits for the next stage and returns it. The barrier also shows that every thread is done with the previous stage,
  // whose loads then start.
  __forceinline__ Stage& advance() {
    wait_for_copy_groups<C.stages - 2>();
    __syncthreads();
    load(stages_[current_]);
    current_ = current_ + 1 == C.stages ? 0 : current_ + 1;
    return stages_[current_];
  }

 private:
  static constexpr int kThreads = C.consumers() * kWarpgroupThreads;

  __forceinline__ void load(Stage& stage) {
    w_.load(stage.weights, k_left_);
    x_.load(stage.activations, k_left_);
    commit_copy_group();
    k_left_ -= kTileK;
  }

  Stages& stages_;
  int current_ = C.stages - 1, k_left_;
  PlainStream<kThreads, C.block_m, C.is_ragged()> x_;
  PlainStream<kThreads, kBlockN, Decoder::kIsKMajor> w_;
};

}  // namespace jbs::sm80
