// Which lane of a warp holds what in a block-scaled `mma.sync`, from the PTX ISA's sections on m16n8k32, m16n8k64 and
// block scaling. Element i of a lane lies in its registers after those before it. `kMmaK` is 32 or 64.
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

// Where both selectors are zero.
constexpr int lane_with_a_scales(int row) { return row % 8 * 4 + row / 8; }
constexpr int lane_with_b_scales(int column) { return column * 4; }

}  // namespace simulator
