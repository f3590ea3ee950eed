// Attention on keys and values of any format, which it decodes a tile at a time. Windows, lengths and pages arrive
// worked out, as View in jax_blockscale/problems/attention.py.
#pragma once

#include <array>
#include <cstdint>

#include "cc/cpu/rows.h"

namespace jbs::cpu {

constexpr int kTaskLanes = 64;  // each a head of a query

// [batch, heads, queries, keys], of which any axis may be shorter, and then repeats. `data` may be null.
template <class T>
struct Dense {
  const T* data;
  std::array<int64_t, 4> sizes;

  const T* Row(int64_t batch, int64_t head, int64_t query) const {
    return data + ((batch % sizes[0] * sizes[1] + head % sizes[1]) * sizes[2] + query % sizes[2]) * sizes[3];
  }
  int64_t step() const { return sizes[3] > 1; }
};

struct Attention {
  int64_t batch, queries, heads, keys, kv_heads;
  int64_t key_dim, value_dim;  // channels of a key, and of a value
  float scale, soft_cap;       // zero for no cap
  bool rounds_probabilities;

  const float* query;  // [batch, queries, heads, depth]
  Rows key, value;     // a head of one token is a row
  int64_t page_size;   // the stores are [pages, kv_heads, page_size] rows, or else [pages, page_size, kv_heads]
  bool is_head_major;
  const int32_t *pages, *slots;  // [batch, keys]
  const int32_t *starts, *ends;  // [batch, queries]
  Dense<float> bias, sinks;
  Dense<bool> mask;
  const int32_t *query_segments, *key_segments;  // or null

  float* out;          // [batch, queries, heads, width]
  float* log_sum_exp;  // [batch, queries, heads]

  // Each takes some queries of the heads that share a key head.
  int64_t lane_blocks() const { return (queries * (heads / kv_heads) + kTaskLanes - 1) / kTaskLanes; }
  int64_t tasks() const { return batch * kv_heads * lane_blocks(); }
};

}  // namespace jbs::cpu
