// This file is the kernel that runs before the matmul, and repacks both operands' scales into `ScaleTile`s.
//
// A *row block* is the rows of an operand that one MMA multiplies: 128 of a weight, or up to `block_m` of x. A *span*
// is `kSpanTiles` scale tiles along K. Each CTA takes one span of one row block.
//
// The tensor cores read NVFP4's scales as unsigned. No quantizer writes a negative one, but a file may hold some. A
// span that has any is copied with those signs moved into its codes, and is marked so that the matmul reads the copy.
#pragma once

#include "sm100/matmul/scheduler.cuh"

namespace jbs::sm100 {

constexpr int kSpanTiles = 4;

// A `PackedShape` has the sizes of one packed matrix: its rows, and the scale blocks, code bytes and spans of each row.
struct PackedShape {
  int rows, blocks, row_bytes, spans;
};

// A `ScaleTiler` repacks the scales of one operand.
template <Config C, Side kSide>
struct ScaleTiler {
  const u8* scales;  // [matrices, rows, blocks]
  ScaleTile* tiles;  // [row blocks, spans, kSpanTiles, row tiles]
  PackedShape shape;
  // The remaining fields are set only where scales have signs.
  const u8* codes;
  u8* signed_codes;
  u8* has_signs;  // [row blocks, spans]

  // Repacks span number `index`, counted over all row blocks. A thread takes one word (four scales) of every 32nd row,
  // since those words are adjacent in a tile.
  __forceinline__ void run(u32 index, int matrix, int first_row, int end_row) const {
    const int k_tile = threadIdx.x % kSpanTiles;
    const int block = (index % shape.spans * kSpanTiles + k_tile) * ScaleTile::kBlocks;
    const auto for_each_word = [&](auto visit) {
      static_for<C.row_tiles(kSide) * ScaleTile::kColumns>([&](int pass) {
        const int row = 32 * pass + threadIdx.x / kSpanTiles;
        const u64 global_row = u64(matrix) * shape.rows + first_row + row;
        visit(row, global_row, first_row + row < end_row ? min(shape.blocks - block, ScaleTile::kBlocks) : 0);
      });
    };

    // Write the scales without their signs.
    ScaleTile* to = tiles + (u64(index) * kSpanTiles + k_tile) * C.row_tiles(kSide);
    u32 signs = 0;
    for_each_word([&](int row, u64 global_row, int count) {
      const u32 word = read_word(scales + global_row * shape.blocks + block, count);
      to[row / ScaleTile::kRows].of_row(row % ScaleTile::kRows) = word & ~kSigns;
      signs |= word & kSigns;
    });

    // If any scale was negative, mark the span and write its signed codes.
    if constexpr (kSigns != 0) {
      const bool has_any = __syncthreads_or(signs != 0);
      if (threadIdx.x == 0) has_signs[index] = has_any;
      if (has_any) for_each_word([&](int, u64 global_row, int count) { move_signs(global_row, block, count); });
    }
  }

 private:
  static constexpr u32 kSigns = C.formats.has_signed_scales() ? 0x80808080 : 0;

  // Returns the `count` scales at `from`, padded with zeros. The padding meets codes of zero, so any but NaN would do.
  u32 read_word(const u8* from, int count) const {
    if (count == ScaleTile::kBlocks && reinterpret_cast<u64>(from) % 4 == 0) return load_vector<u32>(from);
    u32 word = 0;
    for (int i = 0; i < count; ++i) word |= u32(from[i]) << 8 * i;
    return word;
  }

  // Copies `count` scale blocks of a row's codes to `signed_codes`, and negates those whose scale is negative.
  void move_signs(u64 row, int first_block, int count) const {
    for (int block = first_block; block < first_block + count; ++block) {
      const u64 at = row * shape.row_bytes + block * sizeof(u64);
      const bool is_negative = scales[row * shape.blocks + block] >> 7;
      store_vector(signed_codes + at, load_vector<u64>(codes + at) ^ (is_negative ? 0x8888888888888888 : 0));
    }
  }
};

// Returns whether any row of x meets this weight matrix, in a ragged matmul.
inline bool has_rows(const Groups& groups, const Problem& problem, int matrix) {
  const int expert = matrix % groups.counts.experts, stack = matrix / groups.counts.experts;
  for (int batch = 0; batch < problem.batch; ++batch) {
    const u32 group = groups.offset_of(batch) + expert;
    if (groups.stacks[batch] == stack && group < groups.counts.groups && groups.size_of(batch, group) > 0) return true;
  }
  return false;
}

// Runs the kernel. The first `weight_spans` CTAs take the weights, and the rest take x. In a ragged matmul they also
// write each M block to `work_list`, which is otherwise null.
template <Config C>
__forceinline__ void tile_scales(const ScaleTiler<C, Side::kWeights>& weights,
                                 const ScaleTiler<C, Side::kActivations>& activations, const auto& m_scheduler,
                                 const Problem& problem, u32 weight_spans, Work* work_list) {
  pdl_launch_dependents();
  if (blockIdx.x < weight_spans) {
    const u32 row_block = blockIdx.x / weights.shape.spans, per_matrix = ceil_div(problem.n, kLanes);
    const int matrix = row_block / per_matrix;
    if constexpr (C.is_ragged()) {
      if (!has_rows(m_scheduler.groups, problem, matrix)) return;  // most experts have none when M is small
    }
    return weights.run(blockIdx.x, matrix, row_block % per_matrix * kLanes, problem.n);
  }
  const u32 index = blockIdx.x - weight_spans, row_block = index / activations.shape.spans;
  const Work work = find_m_block<C>(m_scheduler, problem, row_block);
  if (C.is_ragged() && index % activations.shape.spans == 0 && threadIdx.x == 0) work_list[row_block] = work;
  if (work.first_m < work.end_m)
    activations.run(index, problem.x_is_batched ? work.batch : 0, work.first_m, work.end_m);
}

}  // namespace jbs::sm100
