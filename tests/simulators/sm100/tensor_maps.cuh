// This file does TMA's tiled copies in software. On a CPU it does all of them, and on Hopper only those of the packed
// 4- and 6-bit types, which Hopper lacks.
#pragma once

#include "state.cuh"

namespace jbs::simulator {

// Returns a swizzled address: the bits from 4 up that lie within `span_bytes`, exclusive-or as many bits from 7 up.
inline u32 swizzled(u32 address, u32 span_bytes) { return address ^ (address >> 3 & (span_bytes - 1) & ~15u); }

inline const Map& map_of(const void* handle) {
  int index = 0;
  while (sm().maps[index].handle != handle) require(++index < 4, "an unknown tensor map");
  return sm().maps[index];
}

inline bool is_packed(const Map& map) { return map.plan.element_bits < 8; }

// Copies the box at `at` to `address` in this CTA, and returns the bytes that the barrier must count. Each 16 elements
// take 16 bytes, of which packed types leave the last ones undefined.
inline int copy_box(const Map& map, u32 address, int3 at) {
  const MapPlan& plan = map.plan;
  const int words = plan.element_bits / 2, row_bytes = plan.box[0];
  require(plan.rank == 3 && plan.box[2] == 1 && plan.element_bits <= 8, "a tensor map that is not simulated");
  require(address % (8 * row_bytes) == 0, "a box that does not start where its swizzle does");
  require(at.x % (is_packed(map) ? 128 : 16) == 0, "a box's first coordinate is not aligned");
  require(reinterpret_cast<u64>(map.data) % (is_packed(map) ? 32 : 16) == 0, "a tensor is not aligned");
  u8* shared = shared_memory(own_rank());
  for (int row = 0; row < plan.box[1]; ++row) {
    const u8* from = map.data + u64(at.z) * plan.strides[2] + u64(at.y + row) * plan.strides[1];
    for (int element = 0; element < row_bytes; element += 16) {
      const bool exists = at.x + element < plan.sizes[0] && at.y + row < plan.sizes[1] && at.z < plan.sizes[2];
      const u32* group = reinterpret_cast<const u32*>(from) + (at.x + element) / 16 * words;
      u32* to = reinterpret_cast<u32*>(shared + swizzled(address + row * row_bytes + element, row_bytes));
      u32 values[4];
      for (int i = 0; i < 4; ++i) values[i] = i >= words ? 0xa5c3e187 : exists ? group[i] : 0;
      for (int i = 0; i < 4; ++i) to[i] = values[i];
    }
  }
  return plan.box[1] * row_bytes / 16 * words * 4;
}

}  // namespace jbs::simulator
