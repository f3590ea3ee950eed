// Which tile a block has. Tokens change fastest, so that neighbouring blocks share their weights.
#pragma once

#include "gfx950/lds.cuh"
#include "gfx950/matmul/tiling.cuh"

namespace jbs::gfx950 {

struct Product {
  int batch, tokens, channels, steps;
  int token_tiles, channel_tiles, splits;
  int x_is_batched;
};

struct Work {
  int split, batch, matrix;
  int first_token, tokens;  // none for a block that is left over
  int first_channel, channels;
  int first_step, end_step;
  bool is_void;  // its results are zero

  Window x(const Product& p, int step) const {
    return {u64(p.x_is_batched ? batch : 0) * p.tokens + first_token, tokens, step, step >= end_step};
  }
  Window w(const Product& p, int step) const {
    return {u64(matrix) * p.channels + first_channel, channels, step, step >= end_step};
  }
};

// A scheduler's `place` sets the matrix, the tokens and the steps of token tile number `index`.
struct DenseScheduler {
  template <Tiling C>
  void place(const Product& p, int index, Work& work) const {
    work.matrix = work.batch, work.end_step = p.steps;
    work.first_token = index * C.tokens, work.tokens = smaller(p.tokens - work.first_token, C.tokens);
  }
};

struct SegmentedScheduler {
  const int32* spans;  // [batch, 2], in whole steps of K

  template <Tiling C>
  void place(const Product& p, int index, Work& work) const {
    DenseScheduler{}.place<C>(p, index, work);
    work.first_step = spans[2 * work.batch] / kStepDepth, work.end_step = spans[2 * work.batch + 1] / kStepDepth;
    work.matrix = 0, work.is_void = work.first_step == work.end_step;
  }
};

// The tokens before the first expert's, and those after the last one's, have void tiles.
struct RaggedScheduler {
  const int32* bounds;  // [batch, experts + 1]
  const int32* stacks;
  int experts;

  template <Tiling C>
  void place(const Product& p, int index, Work& work) const {
    const int32* own = bounds + u64(work.batch) * (experts + 1);
    for (int expert = -1, start = 0; expert <= experts; ++expert) {
      const int end = expert < experts ? own[expert + 1] : p.tokens, tiles = ceil_div(end - start, C.tokens);
      if (index < tiles) {
        work.first_token = start + index * C.tokens, work.tokens = smaller(end - work.first_token, C.tokens);
        work.is_void = expert < 0 || expert == experts;
        if (!work.is_void) work.matrix = stacks[work.batch] * experts + expert, work.end_step = p.steps;
        return;
      }
      index -= tiles, start = end;
    }
  }
};

template <Tiling C>
__forceinline__ Work work_of_block(const auto& scheduler, const Product& p) {
  const u32 column = blockIdx.x / p.token_tiles, matrix = column / p.channel_tiles;
  Work work{.split = int(matrix / p.batch), .batch = int(matrix % p.batch)};
  work.first_channel = column % p.channel_tiles * C.channels;
  work.channels = smaller(p.channels - work.first_channel, C.channels);
  scheduler.template place<C>(p, blockIdx.x % p.token_tiles, work);

  const int share = ceil_div(work.end_step - work.first_step, p.splits);
  work.first_step += work.split * share, work.end_step = smaller(work.first_step + share, work.end_step);
  return work;
}

}  // namespace jbs::gfx950
