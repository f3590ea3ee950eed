// The part of an output tile that one warpgroup finishes.
//
// It owns every `partials`-th quad of tokens, in each of its channel tiles. It goes through them in chunks
// of `chunk_fragments` slots, and a thread has two channels at two tokens of each slot and tile.
#pragma once

#include "common/epilogue/operands.cuh"
#include "common/matmul/config.cuh"

namespace jbs::matmul {

// One thread's two channels at one token.
struct Place {
  int chunk, slot, tile;
  int m;  // of the quad's eight
};

template <Tiling C>
struct Subtile {
  const Problem& problem;
  const Work& work;
  int wg_n, partial_index;
  bool is_inner;  // pass a constant

  // Channels and tokens count from the start of the block's tile.
  int first_n(int tile = 0) const { return (wg_n * C.wg_n_tiles + tile) * kTileN; }
  // This thread's even channel of a tile, from that tile's first. In tensor memory a warp has 32 channels in a row, 16
  // for each of the two tiles, so there this can lie outside it.
  static int own_n(int tile) {
    if constexpr (!C.is_in_tensor_memory) return even_n();
    const int thread = warpgroup_thread(), row = thread / 4 % 8;
    return thread / 32 * 32 + tile * (16 - kTileN) + row % 2 * 8 + row / 2 * 2;
  }
  int fragment(int chunk, int slot) const { return partial_index + (chunk * C.chunk_fragments + slot) * C.partials(); }
  bool owns(int chunk, int slot) const {
    return C.fragments() % C.partials() == 0 || fragment(chunk, slot) < C.fragments();
  }

  // Only a ragged product has many chunks past the last token.
  bool skips(int chunk) const {
    return !owns(chunk, 0) || (C.is_ragged() && work.first_m + kFragmentM * fragment(chunk, 0) >= work.end_m);
  }

  Site site(Place place) const { return site(place, first_n(place.tile) + own_n(place.tile)); }

  Site site(Place place, int n) const {
    Site site{work.batch, work.first_m + kFragmentM * fragment(place.chunk, place.slot) + place.m,
              work.n_tile * kTileN + n, Site::kNoEdge};
    if (!is_inner) site.room = site.m < work.end_m ? problem.n - site.n : Site::kOutside;
    if (!owns(place.chunk, place.slot)) site.room = Site::kOutside;
    return site;
  }

  // For what does not vary by token.
  Site first_row_site(int tile) const {
    const int n = work.n_tile * kTileN + first_n(tile) + own_n(tile);
    return {work.batch, work.first_m, n, problem.n - n};
  }

  bool touches_edge() const {
    return work.first_m + C.block_m > work.end_m || (work.n_tile + C.block_n_tiles()) * kTileN > problem.n;
  }
};

}  // namespace jbs::matmul
