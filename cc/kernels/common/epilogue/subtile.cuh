// A `Subtile` is the part of an output tile that one warpgroup takes through the epilogue.
//
// Along N it is the warpgroup's own weight tiles. Along M it is every `partials`-th n8 fragment, so all of them where K
// is not split. The epilogue takes these in *chunks* of `chunk_fragments`, and a fragment's *slot* is its index in its
// chunk. For each slot and weight tile, a thread has two adjacent n at two adjacent m.
#pragma once

#include "common/epilogue/operands.cuh"
#include "common/matmul/config.cuh"

namespace jbs::matmul {

// A `Place` names one thread's two adjacent n at one m.
struct Place {
  int chunk, slot, tile;
  int m;  // the row among the fragment's eight
};

template <Tiling C>
struct Subtile {
  const Problem& problem;
  const Work& work;
  int wg_n, partial_index;
  bool is_inner;  // the tile touches no edge of the result; set it to a constant

  // Returns where one of this warpgroup's weight tiles starts, counted from the start of the output tile.
  int first_n(int tile = 0) const { return (wg_n * C.wg_n_tiles + tile) * kTileN; }
  // Returns this thread's even n, counted from `first_n(tile)`. In tensor memory a warp has 32 consecutive n, 16 for
  // each of the two tiles, so there the result can lie outside that tile.
  static int own_n(int tile) {
    if constexpr (!C.is_in_tensor_memory) return even_n();
    const int thread = warpgroup_thread(), row = thread / 4 % 8;
    return thread / 32 * 32 + tile * (16 - kTileN) + row % 2 * 8 + row / 2 * 2;
  }
  // Returns the index, within the output tile, of the n8 fragment in a slot.
  int fragment(int chunk, int slot) const { return partial_index + (chunk * C.chunk_fragments + slot) * C.partials(); }
  bool owns(int chunk, int slot) const {
    return C.fragments() % C.partials() == 0 || fragment(chunk, slot) < C.fragments();
  }

  // Returns whether a chunk can be left out. Only a ragged matmul has enough chunks past its last row to check for
  // them.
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

  // Returns this thread's site in the tile's first row, for operands that do not vary along M.
  Site first_row_site(int tile) const {
    const int n = work.n_tile * kTileN + first_n(tile) + own_n(tile);
    return {work.batch, work.first_m, n, problem.n - n};
  }

  bool touches_edge() const {
    return work.first_m + C.block_m > work.end_m || (work.n_tile + C.block_n_tiles()) * kTileN > problem.n;
  }
};

}  // namespace jbs::matmul
