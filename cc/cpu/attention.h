// This header describes a problem for the CPU's flash attention, which is in kernels/attention.h. Keys and values may
// have any format, and are decoded a tile at a time. Python has already resolved windows, lengths and pages into
// indices: see jax_blockscale/problems/attention.py.
#pragma once

#include <array>
#include <cstdint>

#include "cc/cpu/rows.h"

namespace jbs::cpu {

constexpr int kTaskLanes = 64;  // query rows per task; a query row is one head of one query, and takes a SIMD lane

// A `Dense` is an optional [batch, heads, queries, keys] operand: `data` is null if it is absent. An axis that is
// shorter than the problem's repeats.
template <class T>
struct Dense {
  const T* data;
  std::array<int64_t, 4> sizes;

  const T* Row(int64_t batch, int64_t head, int64_t query) const {
    return data + ((batch % sizes[0] * sizes[1] + head % sizes[1]) * sizes[2] + query % sizes[2]) * sizes[3];
  }
  // Returns the stride along the keys, which is zero if that axis broadcasts.
  int64_t step() const { return sizes[3] > 1; }
};

struct Attention {
  int64_t batch, queries, heads, keys, kv_heads;
  int64_t key_dim, value_dim;  // the head sizes of the keys and of the values
  bool is_latent;              // a key is its value, and then its row of `key`
  float scale, soft_cap;       // `soft_cap` is zero if there is none
  bool rounds_probabilities;   // whether probabilities are rounded to E4M3, for `compute="fp8"`

  const float* query;  // [batch, queries, heads, key_dim]
  Rows key, value;     // a row is one head of one token
  int64_t page_size;
  bool is_head_major;            // rows are [pages, kv_heads, page_size] if true, else [pages, page_size, kv_heads]
  const int32_t *pages, *slots;  // [batch, keys]: each key's page, and its slot in that page
  const int32_t *starts, *ends;  // [batch, queries]: the range of keys that each query sees
  Dense<float> bias, sinks;
  Dense<bool> mask;
  const int32_t *query_segments, *key_segments;  // [batch, queries] and [batch, keys], or null

  float* out;          // [batch, queries, heads, value_dim]
  float* log_sum_exp;  // [batch, queries, heads]

  // Returns the number of a key's first channels that are stored in `value`.
  int64_t shared_dim() const { return is_latent ? value_dim : 0; }

  // A task takes up to `kTaskLanes` query rows that share a KV head, so a GQA group decodes its keys once.
  int64_t lane_blocks() const { return (queries * (heads / kv_heads) + kTaskLanes - 1) / kTaskLanes; }
  int64_t tasks() const { return batch * kv_heads * lane_blocks(); }
};

}  // namespace jbs::cpu
