// This file copies quantized activations into a team's pipeline stages. It takes the place of sm80/matmul/loader_x.cuh
// in sm80's kernel, and sm80/matmul/loader.cuh defines teams and says who waits on whom.
#pragma once

#include "sm120/kinds.cuh"
#include "sm80/matmul/loader_x.cuh"

namespace jbs::sm120 {

using namespace sm80;

// `QuantizedRows` is x in global memory: its codes as the MMA takes them, and its scale bytes. Each row is padded with
// zeros to whole stages.
template <Tiling C, Kind kKind, Element kElement_>
struct QuantizedRows {
  static_assert(C.wg_k_tiles == 2);
  static constexpr Element kElement = kElement_;
  static constexpr int kRowBytes = C.wg_k_tiles * slices_of(kKind) * kSliceBytes, kRowVectors = kRowBytes / 16;
  static constexpr int kScaleWords = C.wg_k_tiles * blocks_of(kKind) / 4;

  struct Stage {
    u8 codes[C.block_m][kRowBytes];
    Vector<u32, kScaleWords> scales[C.block_m];

    // Returns a row's 16-byte vector. Rows are swizzled, so that the same vector of eight rows lies in different banks.
    u8* vector_at(int row, int index) { return &codes[row][(index ^ row * kRowVectors / 8 % kRowVectors) * 16]; }
  };

  const u8 *codes, *scales;
  const float* tensor_scales;  // NVFP4's tensor scale for each row

  // A `Stream` is one thread's position in x, which each `load` moves on by a step.
  class Stream {
   public:
    Stream() = default;
    __forceinline__ Stream(const QuantizedRows& x, const Problem& problem, const Work& work, int k_tile, int k_tiles)
        : rows_(min(work.end_m - work.first_m, C.block_m)), row_stages_(ceil_div(k_tiles, C.wg_k_tiles)) {
      const u64 first = first_row_of(problem, work) * row_stages_ + k_tile / C.wg_k_tiles;
      codes_ = own_source<kRowVectors>(reinterpret_cast<const uint4*>(x.codes), first);
      scales_ = own_source<kScaleWords>(reinterpret_cast<const u32*>(x.scales), first);
    }

    // Starts this thread's copies for the next stage. Rows past the end of the tile keep whatever they held.
    __forceinline__ void load(Stage& stage, int tiles_left) {
      constexpr int kRows = kTeamThreads<C> / kRowVectors;
      static_assert(C.block_m * kScaleWords <= kTeamThreads<C>);
      const int thread = team_thread<C>(), rows = tiles_left > 0 ? rows_ : 0;
      const SmemAddress to = stage.vector_at(thread / kRowVectors, thread % kRowVectors);
      static_for<ceil_div(C.block_m, kRows)>([&](int pass) {
        const int row = pass * kRows;
        copy_vector_if(row + thread / kRowVectors < rows, to + row * kRowBytes,
                       codes_ + u64(row) * row_stages_ * kRowVectors);
      });
      copy_word_if(thread / kScaleWords < rows, &stage.scales[0][0] + thread, scales_);
      codes_ += C.warpgroups_k * kRowVectors;
      scales_ += C.warpgroups_k * kScaleWords;
    }

   private:
    // Returns this thread's first source address, where `kRowThreads` adjacent threads copy one row of a stage.
    template <int kRowThreads, class T>
    const T* own_source(const T* data, u64 first) const {
      return data + (first + u64(team_thread<C>() / kRowThreads) * row_stages_) * kRowThreads +
             threadIdx.x % kRowThreads;
    }

    int rows_;
    u32 row_stages_;  // the length of a row of x, in stages
    const uint4* codes_;
    const u32* scales_;
  };
};

}  // namespace jbs::sm120
