// Which lane of a warp holds what in a block-scaled `mma.sync`, from the PTX ISA's sections on m16n8k32, m16n8k64 and
// block scaling. Element i of a lane lies in its registers after those before it. `kDepth` is 32 or 64.
#pragma once

namespace model {

struct At {
  int row, column;
};

template <int kDepth>
constexpr At a_element(int lane, int i) {
  constexpr int kRun = kDepth / 8;
  return {(lane >> 2) + (i / kRun & 1) * 8, (lane & 3) * kRun + i % kRun + (i >= 2 * kRun) * kDepth / 2};
}

template <int kDepth>
constexpr At b_element(int lane, int i) {
  constexpr int kRun = kDepth / 8;
  return {(lane & 3) * kRun + i % kRun + (i >= kRun) * kDepth / 2, lane >> 2};
}

constexpr At c_element(int lane, int i) { return {(lane >> 2) + (i >= 2) * 8, (lane & 3) * 2 + (i & 1)}; }

// Where both selectors are zero.
constexpr int lane_with_a_scales(int row) { return row % 8 * 4 + row / 8; }
constexpr int lane_with_b_scales(int column) { return column * 4; }

}  // namespace model
