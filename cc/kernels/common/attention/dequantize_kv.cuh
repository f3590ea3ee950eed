// This kernel decodes quantized keys and values once, into 16-bit scratch, so that a flash kernel's many tiles of
// queries can copy them and need not each decode them again.
//
// The scratch is in proportion to the queries: every token brings the same number of slots, and a sequence has those of
// its tokens. So no sequence's place depends on another's length. One whose keys do not fit is left as it is.
#pragma once

#include "common/attention/problem.cuh"
#include "common/attention/smem_tile.cuh"

namespace jbs::attention {

// `KvScratch` lays out the scratch, whose arrays are [KV heads, slots, channels].
// jax_blockscale/backends/cuda/sm90/attention/scratch.py fills it in.
struct KvScratch {
  static constexpr int kChunk = 16;  // the slots that a warp fills at a time

  int slots;
  int density;      // the slots for every 64 tokens
  int margin;       // the slots before a sequence's first visible key, into which a tile of keys may reach
  int min_queries;  // with fewer queries than this, a sequence's keys are read too seldom to gain

  // A `Share` is a sequence's part of the scratch. Its margin repeats the first key, since other bytes may be NaN.
  struct Share {
    Span span;  // the keys that it holds
    int first;  // the slot of the first of them
    bool is_used;

    int slot_of(int key) const { return key - span.start + first; }
    int key_at(int slot) const { return slot - first + span.start; }
  };

  int first_slot(u32 token) const { return u64(token) * density / (64 * kChunk) * kChunk; }

  // Returns a sequence's share. The entries of one sequence all have that sequence's.
  template <Features F, class Bias>
  Share share(const Problem<F, Bias>& problem, const Sequence& member) const {
    const Sequence sequence = problem.whole_sequence(member);
    const int token = problem.token_index(sequence, 0), first = first_slot(token) + margin;
    const Span span = problem.span(sequence, 0, sequence.queries);
    const bool fits = span.end - span.start <= first_slot(token + problem.written_queries(sequence)) - first;
    return {span, first, fits && sequence.queries >= min_queries};
  }
};

// `GlobalRows` lets `GatheredRows` store to plain rows in global memory.
template <int kChannels>
struct GlobalRows {
  bfloat16* first;

  void* vector_at(int row, int index) const { return first + row * kChannels + 8 * index; }
};

// Fills the scratch. Each sequence or entry has the chunks that its own tokens bring, and a warp takes one KV head of
// one chunk at a time.
template <Features F, class Bias, class Keys, class Values>
__forceinline__ void dequantize_kv(const Problem<F, Bias>& problem, const KvScratch& scratch, const Keys& keys,
                                   const Values& values, bfloat16* to_keys, bfloat16* to_values) {
  constexpr int kChunk = KvScratch::kChunk;
  pdl_launch_dependents();
  pdl_wait();
  const u32 warps = blockDim.x / 32, chunks = scratch.first_slot(problem.sizes.queries) / kChunk + 1;
  const u32 count = problem.batch() * chunks * F.kv_heads;
  for (u32 index = blockIdx.x * warps + warp_index(); index < count; index += gridDim.x * warps) {
    const u32 head = index % F.kv_heads, chunk = index / F.kv_heads;
    const Sequence sequence = problem.sequence(chunk / chunks);
    const KvScratch::Share share = scratch.share(problem, sequence);
    const int slot = scratch.first_slot(problem.token_index(sequence, 0)) + chunk % chunks * kChunk;
    if (!share.is_used || slot >= share.slot_of(share.span.end)) continue;

    const int key = share.span.nearest(share.key_at(slot) + threadIdx.x % kChunk);
    const u32 rows = problem.kv_row_index(problem.locate(sequence, key), head);
    const DecodedRows<Keys, kChunk, F.head_size> key_rows(keys, rows);
    const DecodedRows<Values, kChunk, F.value_size> value_rows(values, rows);
    const u64 row = u64(head) * scratch.slots + slot;
    GlobalRows<F.head_size> key_chunk{to_keys + row * F.head_size};
    GlobalRows<F.value_size> value_chunk{to_values + row * F.value_size};
    key_rows.store(key_chunk, 0);
    value_rows.store(value_chunk, 0);
  }
}

}  // namespace jbs::attention
