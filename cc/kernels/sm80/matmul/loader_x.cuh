// This file copies 16-bit activations into a team's pipeline stages. loader.cuh defines teams and their waits.
#pragma once

#include "common/epilogue/subtile.cuh"
#include "common/ptx/cp_async.cuh"

namespace jbs::sm80 {

using namespace matmul;

template <Tiling C>
constexpr int kTeamThreads = C.warpgroups_n * kWarpgroupThreads;
template <Tiling C>
inline u32 team_thread() {
  return threadIdx.x % kTeamThreads<C>;
}

// Returns the index of a tile's first row among all the rows of x, over the whole batch.
inline u64 first_row_of(const Problem& problem, const Work& work) {
  return u64(work.batch * problem.x_is_batched) * problem.m + work.first_m;
}

// `PlainRows` is x in global memory. Each activation is the sum of `kTerms` *terms* of type T, whose tiles alternate
// along K.
template <Tiling C, class T, int kTerms_>
struct PlainRows {
  static constexpr int kTerms = kTerms_;
  using Stage = ActivationTile<C.block_m>[C.wg_k_tiles * kTerms];

  const T* data;

  // A `Stream` is one thread's position in x, which each `load` moves on by a step.
  class Stream {
   public:
    Stream() = default;
    __forceinline__ Stream(const PlainRows& x, const Problem& problem, const Work& work, int k_tile, int k_tiles)
        : rows_(work.end_m - work.first_m), row_vectors_(k_tiles * kTerms * kRowVectors) {
      const u64 row = first_row_of(problem, work) + team_thread<C>() / kRowVectors % C.block_m;
      next_ = reinterpret_cast<const uint4*>(x.data) + row * row_vectors_ + k_tile * kTerms * kRowVectors +
              threadIdx.x % kRowVectors;
    }

    // Starts this thread's copies for the next stage. In each pass the team copies some rows of one tile, or several
    // whole tiles. Rows past the end of the output tile keep whatever they held.
    __forceinline__ void load(Stage& stage, int tiles_left) {
      constexpr int kTiles = C.wg_k_tiles * kTerms, kRows = kTeamThreads<C> / kRowVectors;
      constexpr int kPassTiles = larger(kRows / C.block_m, 1), kTilePasses = ceil_div(C.block_m, kRows);
      static_assert(C.block_m % kRows == 0 || kRows % C.block_m == 0);
      const int own_row = team_thread<C>() / kRowVectors % C.block_m,
                own_tile = team_thread<C>() / kRowVectors / C.block_m;
      const SmemAddress to = stage[own_tile].vector_at(own_row, threadIdx.x % kRowVectors);
      static_for<kTilePasses * ceil_div(kTiles, kPassTiles)>([&](int pass) {
        const int row = pass % kTilePasses * kRows, tile = pass / kTilePasses * kPassTiles;
        copy_vector_if(own_row + row < rows_ && own_tile + tile < kTiles, to + (tile * C.block_m + row) * kSwizzleBytes,
                       next_ + u64(row) * row_vectors_ + (own_tile + tile) * kRowVectors,
                       (own_tile + tile) / kTerms < tiles_left);
      });
      next_ += C.block_k_tiles() * kTerms * kRowVectors;
    }

   private:
    static constexpr int kRowVectors = kSwizzleBytes / 16;

    int rows_;
    u32 row_vectors_;
    const uint4* next_;
  };
};

}  // namespace jbs::sm80
