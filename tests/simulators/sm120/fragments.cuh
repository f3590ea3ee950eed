// This file says which lane of a warp holds each element of a block-scaled `mma.sync`. It follows the PTX ISA's
// sections on m16n8k32, m16n8k64 and block scaling. A lane's elements lie in its registers in the order of `i`, and
// `kMmaK` is 32 or 64.
#pragma once

namespace simulator {

struct At {
  int row, column;
};

template <int kMmaK>
constexpr At a_element(int lane, int i) {
  constexpr int kContiguous = kMmaK / 8;
  return {(lane >> 2) + (i / kContiguous & 1) * 8,
          (lane & 3) * kContiguous + i % kContiguous + (i >= 2 * kContiguous) * kMmaK / 2};
}

template <int kMmaK>
constexpr At b_element(int lane, int i) {
  constexpr int kContiguous = kMmaK / 8;
  return {(lane & 3) * kContiguous + i % kContiguous + (i >= kContiguous) * kMmaK / 2, lane >> 2};
}

constexpr At c_element(int lane, int i) { return {(lane >> 2) + (i >= 2) * 8, (lane & 3) * 2 + (i & 1)}; }

// These return the lane that supplies a row's or a column's scales, where the byte and thread selectors are both zero.
constexpr int lane_with_a_scales(int row) { return row % 8 * 4 + row / 8; }
constexpr int lane_with_b_scales(int column) { return column * 4; }

}  // namespace simulator
