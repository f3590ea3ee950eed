// The part of an output tile that one warpgroup finishes.
//
// It owns every `parts`-th quad of tokens, in each of its channel tiles. It goes through them in chunks
// of `chunk_quads` slots, and a thread has two channels at two tokens of each slot and tile.
#pragma once

#include "common/epilogue/operands.cuh"
#include "common/matmul/config.cuh"

namespace jbs::matmul {

// One thread's two channels at one token.
struct Place {
  int chunk, slot, tile;
  int token;  // of the quad's eight
};

template <Tiling C>
struct Patch {
  const Problem& problem;
  const Work& work;
  int channel_group, part;
  bool is_inner;  // pass a constant

  // Channels and tokens count from the start of the block's tile.
  int first_channel(int tile = 0) const { return (channel_group * C.group_tiles + tile) * kTileChannels; }
  // This thread's even channel of a tile, from that tile's first. In tensor memory a warp has 32 channels in a row, 16
  // for each of the two tiles, so there this can lie outside it.
  static int own_channel(int tile) {
    if constexpr (!C.is_in_tensor_memory) return even_channel();
    const int thread = warpgroup_thread(), row = thread / 4 % 8;
    return thread / 32 * 32 + tile * (16 - kTileChannels) + row % 2 * 8 + row / 2 * 2;
  }
  int quad(int chunk, int slot) const { return part + (chunk * C.chunk_quads + slot) * C.parts(); }
  bool owns(int chunk, int slot) const { return C.quads() % C.parts() == 0 || quad(chunk, slot) < C.quads(); }

  // Only a ragged product has many chunks past the last token.
  bool skips(int chunk) const {
    return !owns(chunk, 0) || (C.is_ragged() && work.token + kQuadTokens * quad(chunk, 0) >= work.end_token);
  }

  Site site(Place place) const { return site(place, first_channel(place.tile) + own_channel(place.tile)); }

  Site site(Place place, int channel) const {
    Site site{work.batch, work.token + kQuadTokens * quad(place.chunk, place.slot) + place.token,
              work.channel_tile * kTileChannels + channel, Site::kNoEdge};
    if (!is_inner) site.room = site.token < work.end_token ? problem.channels - site.channel : Site::kOutside;
    if (!owns(place.chunk, place.slot)) site.room = Site::kOutside;
    return site;
  }

  // For what does not vary by token.
  Site top_site(int tile) const {
    const int channel = work.channel_tile * kTileChannels + first_channel(tile) + own_channel(tile);
    return {work.batch, work.token, channel, problem.channels - channel};
  }

  bool touches_edge() const {
    return work.token + C.tokens > work.end_token ||
           (work.channel_tile + C.channel_tiles()) * kTileChannels > problem.channels;
  }
};

}  // namespace jbs::matmul
