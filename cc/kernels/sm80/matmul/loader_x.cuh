// How a team copies bfloat16 activations into the stages of its ring.
#pragma once

#include "common/epilogue/subtile.cuh"
#include "common/ptx/cp_async.cuh"

namespace jbs::sm80 {

using namespace matmul;

template <Tiling C>
constexpr int kTeamThreads = C.channel_groups * kWarpgroupThreads;
template <Tiling C>
inline u32 team_thread() {
  return threadIdx.x % kTeamThreads<C>;
}

// Among all the tokens of x.
inline u64 first_row_of(const Problem& problem, const Work& work) {
  return u64(work.batch * problem.x_is_batched) * problem.tokens + work.token;
}

// Each activation is the sum of `kTerms` values, whose tiles alternate along K.
template <Tiling C, int kTerms_>
struct Bfloat16Rows {
  static constexpr int kTerms = kTerms_;
  using Stage = ActivationTile<C.tokens>[C.depth * kTerms];

  const bfloat16* data;

  class Stream {
   public:
    Stream() = default;
    __forceinline__ Stream(const Bfloat16Rows& x, const Problem& problem, const Work& work, int k_tile, int k_tiles)
        : tokens_(work.end_token - work.token), row_pieces_(k_tiles * kTerms * kRowPieces) {
      const u64 row = first_row_of(problem, work) + team_thread<C>() / kRowPieces % C.tokens;
      next_ = reinterpret_cast<const uint4*>(x.data) + row * row_pieces_ + k_tile * kTerms * kRowPieces +
              threadIdx.x % kRowPieces;
    }

    // A pass takes some rows of one tile, or several whole tiles. Rows with no token keep what they held.
    __forceinline__ void load(Stage& stage, int tiles_left) {
      constexpr int kTiles = C.depth * kTerms, kRows = kTeamThreads<C> / kRowPieces;
      constexpr int kPassTiles = larger(kRows / C.tokens, 1), kTilePasses = ceil_div(C.tokens, kRows);
      static_assert(C.tokens % kRows == 0 || kRows % C.tokens == 0);
      const int own_row = team_thread<C>() / kRowPieces % C.tokens, own_tile = team_thread<C>() / kRowPieces / C.tokens;
      const Anchor to = stage[own_tile].piece(own_row, threadIdx.x % kRowPieces);
      static_for<kTilePasses * ceil_div(kTiles, kPassTiles)>([&](int pass) {
        const int row = pass % kTilePasses * kRows, tile = pass / kTilePasses * kPassTiles;
        copy_piece_if(own_row + row < tokens_ && own_tile + tile < kTiles, to + (tile * C.tokens + row) * kPanelBytes,
                      next_ + u64(row) * row_pieces_ + (own_tile + tile) * kRowPieces,
                      (own_tile + tile) / kTerms < tiles_left);
      });
      next_ += C.stage_tiles() * kTerms * kRowPieces;
    }

   private:
    static constexpr int kRowPieces = kPanelBytes / 16;

    int tokens_;
    u32 row_pieces_;
    const uint4* next_;
  };
};

}  // namespace jbs::sm80
