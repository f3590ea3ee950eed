// How a team copies quantized activations into the stages of its ring.
#pragma once

#include "sm120/kinds.cuh"
#include "sm80/matmul/loader_x.cuh"

namespace jbs::sm120 {

using namespace sm80;

// Codes as the MMA takes them, and scale bytes, in rows that are padded with zeros to whole stages.
template <Tiling C, Kind kKind, Element kElement_>
struct CodedRows {
  static_assert(C.depth == 2);
  static constexpr Element kElement = kElement_;
  static constexpr int kRowBytes = C.depth * slices_of(kKind) * kSliceBytes, kRowPieces = kRowBytes / 16;
  static constexpr int kScaleWords = C.depth * blocks_of(kKind) / 4;

  struct Stage {
    u8 codes[C.tokens][kRowBytes];
    Vector<u32, kScaleWords> scales[C.tokens];

    // Swizzled, so that eight rows have each piece in different banks.
    u8* piece(int row, int index) { return &codes[row][(index ^ row * kRowPieces / 8 % kRowPieces) * 16]; }
  };

  const u8 *codes, *scales;
  const float* token_scales;  // for NVFP4

  class Stream {
   public:
    Stream() = default;
    __forceinline__ Stream(const CodedRows& x, const Problem& problem, const Work& work, int k_tile, int k_tiles)
        : tokens_(min(work.end_token - work.token, C.tokens)), row_stages_(ceil_div(k_tiles, C.depth)) {
      const u64 first = first_row_of(problem, work) * row_stages_ + k_tile / C.depth;
      codes_ = own_part<kRowPieces>(reinterpret_cast<const uint4*>(x.codes), first);
      scales_ = own_part<kScaleWords>(reinterpret_cast<const u32*>(x.scales), first);
    }

    // Rows with no token keep what they held.
    __forceinline__ void load(Stage& stage, int tiles_left) {
      constexpr int kRows = kTeamThreads<C> / kRowPieces;
      static_assert(C.tokens * kScaleWords <= kTeamThreads<C>);
      const int thread = team_thread<C>(), tokens = tiles_left > 0 ? tokens_ : 0;
      const Anchor to = stage.piece(thread / kRowPieces, thread % kRowPieces);
      static_for<ceil_div(C.tokens, kRows)>([&](int pass) {
        const int row = pass * kRows;
        copy_piece_if(row + thread / kRowPieces < tokens, to + row * kRowBytes,
                      codes_ + u64(row) * row_stages_ * kRowPieces);
      });
      copy_word_if(thread / kScaleWords < tokens, &stage.scales[0][0] + thread, scales_);
      codes_ += C.k_groups * kRowPieces, scales_ += C.k_groups * kScaleWords;
    }

   private:
    // Where `kParts` neighbouring threads copy one token's share of a stage.
    template <int kParts, class T>
    const T* own_part(const T* data, u64 first) const {
      return data + (first + u64(team_thread<C>() / kParts) * row_stages_) * kParts + threadIdx.x % kParts;
    }

    int tokens_;
    u32 row_stages_;
    const uint4* codes_;
    const u32* scales_;
  };
};

}  // namespace jbs::sm120
