// `Problem` tells every GPU attention kernel which keys a query sees, where they lie, and how its logits are
// transformed. jax_blockscale/reference/attention defines all of that. Kernels keep logits in units of log2, so as to
// use exp2.
//
// - A row is one head of one token, in the queries, the keys or the values.
// - A score is a query's dot product with a key. A logit is a score after the scale, the soft cap and the bias.
// - A GQA group is the query heads that share one KV head.
// - A slot is a key's place in its page. Without a page table, each sequence has one page.
// - A ring is a cache with a sliding window, which keeps position p in slot `p % capacity`.
// - An entry is some of one sequence's new tokens in a ragged step. A kernel's batch is then a list of entries.
#pragma once

#include "common/ptx/pdl.cuh"
#include "common/ptx/warp.cuh"

namespace jbs::attention {

constexpr float kLog2E = 1.44269504f;
constexpr float kMasked = -__builtin_bit_cast(float, kInfinityBits);
// A row max starts at `kLowest` and not at `kMasked`, since the difference of two masked logits would be NaN.
constexpr float kLowest = -0x1.fffffep127f;

// Multiplies `x` by `factor` up to a magnitude of `limit`, and keeps a slope of one beyond it, so that nothing
// overflows.
inline float scaled_up_to(float x, float factor, float limit) {
  return fmaf(fminf(fmaxf(x, -limit), limit), factor - 1, x);
}
// A bias may be the lowest float, which must stay finite. At such magnitudes only the order of the logits matters.
inline float to_log2_units(float x) { return scaled_up_to(x, kLog2E, 0x1p100f); }
inline float from_log2_units(float x) { return scaled_up_to(x, 1 / kLog2E, 0x1p100f * kLog2E); }

// `kMaxLength` equals MAX_LENGTH in jax_blockscale/problems/kv_pages.py. Nearer the end of int, a loop over keys would
// overflow and never end.
constexpr int kMaxLength = 0x7fff0000;

// `Features` has what a kernel is compiled for. jax_blockscale/backends/gpu/attention/codegen.py fills it in.
struct Features {
  int heads, kv_heads;
  int head_size, value_size;  // the channels of a query or a key, and those of a value
  int page_size;              // the slots in a page, or zero without a page table
  int terms;                  // the most bfloat16 terms that add up to an operand's element, or to a probability
  bool is_cache, is_ring, is_ragged;
  bool is_latent;  // the values are also the keys' first channels, and the array of keys has only the others
  bool has_soft_cap, has_bias, has_mask, has_segments, has_positive_scale;

  constexpr int gqa_group() const { return heads / kv_heads; }
  // Returns whether a logit is more than a positive multiple of its score. If not, the largest score gives the largest
  // logit.
  constexpr bool transforms_logits() const { return has_soft_cap || has_bias || !has_positive_scale; }
};

// Returns the tanh of a soft cap, by the fastest means that keeps the operands' precision.
template <Features F>
inline float precise_tanh(float x) {
#ifdef JBS_HAS_FAST_TANH
  if constexpr (F.terms < 3) return fast_tanh(x);
#endif
  return tanhf(x);
}

// A `DenseShape` is the shape of a bias, a mask or the sinks. An axis that is shorter than the problem's repeats.
struct DenseShape {
  int batch, heads, queries, keys;

  u64 row_offset(u32 sequence, int head, int query) const {
    return ((u64(sequence % batch) * heads + min(head, heads - 1)) * queries + min(query, queries - 1)) * keys;
  }
  int column(int key) const { return min(u32(key), keys - 1); }
};

// `Sizes` has the numbers that a kernel is given at launch. In a ragged step, `batch` is the most entries that there
// can be, and `queries` the most in one of them.
struct Sizes {
  int batch, queries, keys, pages, table_width, window_left, window_right;
  float scale, cap, inverse_cap;  // for logits in units of log2
  DenseShape bias, mask, sinks;
};

// outliers.cuh flags this many queries together, for a 16-bit kernel to recompute.
constexpr int kRecomputeQueries = 128;

// A `Sequence` is one member of the batch, with its true numbers of queries and keys.
struct alignas(16) Sequence {
  int index, queries, keys;
  int offset;             // the position of its first query
  bool has_missing_keys;  // a query needs a key that the cache does not hold, so the results are NaN

  // Only an entry has these. Its `index` is its row of the page table, and its `keys` end with its own last query.
  int first_token;    // the place of its first query among the step's tokens
  int first_new_key;  // the position of the first token that its sequence has in this step
  int new_tokens;     // the number of those tokens, or zero if the sequence is not valid
};

// `Entries` is a ragged step's batch for one kernel. It is in global memory, with room for `Sizes::batch` entries.
// ragged/plan.cuh writes it, and says when it may be read.
struct Entries {
  int count;
  mutable u32 taken;  // the work tiles that a persistent kernel's CTAs have taken after their first
  Sequence list[1];
};

// A `Span` is the keys from `start` up to but not including `end`. It is empty if `end` is not past `start`.
struct Span {
  int start, end;

  bool has(int key) const { return u32(key - start) < u32(max(end - start, 0)); }
  bool covers(int first, int count) const { return start <= first && first + count <= end; }
  // Clamps a key to the span. A slot outside may hold NaN, so a key that will be masked is read from inside.
  int nearest(int key) const { return max(min(max(key, start), end - 1), 0); }
};

// A `PageSlot` says where a key lies. The page is as the table gave it, unclamped, so that nothing waits for that load
// until the row is needed.
struct PageSlot {
  u32 page, slot;
};

// A `Problem` has all of a call's operands except the queries, keys and values. Those that are absent are null.
template <Features F, class Bias>
struct Problem {
  const Sizes& sizes;
  const Bias* bias;
  const bool* mask;
  const float* sinks;
  const int *query_segments, *key_segments, *query_lengths, *key_lengths, *page_table, *held;
  const Entries* entries = nullptr;
  bool peeks = false;  // it is read before the kernel's wait, so its lengths are only a guess

  int read(const int* address) const { return peeks ? peek(address) : *address; }
  int batch() const { return F.is_ragged ? entries->count : sizes.batch; }

  // Waits until a ragged step's new tokens are in the pool. Some CTA of each kernel must call this, even with no work,
  // since the next kernel waits only for this one.
  static void wait_for_keys() {
    if constexpr (F.is_ragged) pdl_wait();
  }

  // Returns how many queries of a sequence have rows in the result. The rows after an entry's are another entry's.
  int written_queries(const Sequence& sequence) const { return F.is_ragged ? sequence.queries : sizes.queries; }

  Sequence sequence(int index) const {
    if constexpr (F.is_ragged) return (&entries->list[0])[index];
    const int queries = query_lengths ? min(max(read(query_lengths + index), 0), sizes.queries) : sizes.queries;
    const int given = key_lengths ? max(read(key_lengths + index), 0) : sizes.keys;
    const int keys = min(given, F.is_ring ? kMaxLength : sizes.keys);
    if constexpr (!F.is_cache) return {index, queries, keys, 0, false};
    const int offset = keys - queries;
    const bool has_missing_keys =
        max(offset - sizes.window_left, 0) < read(held + 2 * index) || given > read(held + 2 * index + 1);
    return {index, queries, keys, offset, has_missing_keys};
  }

  // Returns an entry's sequence, with all of its new tokens as queries. Any other member of a batch is whole already.
  static Sequence whole_sequence(Sequence member) {
    if constexpr (F.is_ragged) {
      member.first_token -= member.offset - member.first_new_key;
      member.offset = member.first_new_key;
      member.queries = member.new_tokens;
      member.keys = member.first_new_key + member.new_tokens;
    }
    return member;
  }

  // Returns the keys that any of `count` queries sees, as far as the window and the lengths go.
  Span span(const Sequence& sequence, int first_query, int count = 1) const {
    const int end =
        min(min(first_query + count, sequence.queries) + sequence.offset + sizes.window_right, sequence.keys);
    return {max(first_query + sequence.offset - sizes.window_left, 0),
            first_query < sequence.queries ? max(end, 0) : 0};
  }

  // Returns some keys that every query with a result sees, as far as the window, the lengths and a mask go.
  Span common_span(const Sequence& sequence) const {
    const int queries = written_queries(sequence), end = sequence.queries == queries ? span(sequence, 0).end : 0;
    return {span(sequence, queries - 1).start, F.has_mask ? min(end, first_masked_key(sequence)) : end};
  }

  // Returns the key that a mask's first column stands for. A ragged step's mask covers only new tokens.
  static int first_masked_key(const Sequence& sequence) { return F.is_ragged ? sequence.first_new_key : 0; }

  PageSlot locate(const Sequence& sequence, u32 key) const {
    const u32 slot = F.is_ring ? key % sizes.keys : key;
    if constexpr (F.page_size == 0) {
      return {u32(sequence.index) % sizes.pages, slot};
    } else {
      return {u32(read(page_table + u64(sequence.index) * sizes.table_width + slot / F.page_size)), slot % F.page_size};
    }
  }

  // Returns a key's row in its array, which is [pages, heads, slots] in a cache and otherwise [batch, keys, heads].
  u32 kv_row_index(PageSlot page_slot, int kv_head) const {
    if constexpr (!F.is_cache) return (page_slot.page * sizes.keys + page_slot.slot) * F.kv_heads + kv_head;
    if constexpr (F.page_size == 0) return (page_slot.page * F.kv_heads + kv_head) * sizes.keys + page_slot.slot;
    return (min(page_slot.page, sizes.pages - 1) * F.kv_heads + kv_head) * F.page_size + page_slot.slot;
  }

  // Returns a query's token and sequence in the array of queries, which in a ragged step has one sequence.
  static Pair<int> query_coordinates(const Sequence& sequence, int query) {
    return F.is_ragged ? Pair<int>{sequence.first_token + query, 0} : Pair<int>{query, sequence.index};
  }

  // Returns a query's place among the tokens of all the sequences.
  u32 token_index(const Sequence& sequence, int query) const {
    const Pair<int> at = query_coordinates(sequence, query);
    return u32(at[1]) * sizes.queries + at[0];
  }

  u32 query_row_index(const Sequence& sequence, int query, int head) const {
    return token_index(sequence, query) * F.heads + head;
  }

  // A `QueryRow` has the mask and the logit transform of one head of one query. Its methods take any key, even one
  // outside the arrays.
  struct QueryRow {
    const Sizes& sizes;
    Span span;
    const Bias* bias;
    const bool* mask;
    const int* key_segments;
    int segment, first_masked_key;

    // Applies the soft cap and then the bias to a scaled logit.
    float transformed(float logit, int key) const {
      if constexpr (F.has_soft_cap) logit = sizes.cap * precise_tanh<F>(logit * sizes.inverse_cap);
      if constexpr (F.has_bias) logit += to_log2_units(widen(bias[sizes.bias.column(key)]));
      return logit;
    }

    int segment_of(int key) const { return F.has_segments ? key_segments[min(u32(key), sizes.keys - 1)] : 0; }

    bool sees(int key, int key_segment) const {
      bool sees = span.has(key) && key_segment == segment;
      if constexpr (F.has_mask) {
        const int column = key - first_masked_key;
        sees &= mask[sizes.mask.column(column)] || (F.is_ragged && u32(column) >= sizes.mask.keys);
      }
      return sees;
    }

    // Returns whether the query is sure to see `count` keys, segments aside.
    bool sees_all(int first_key, int count) const {
      const int column = first_key - first_masked_key;
      const bool is_unmasked = !F.has_mask || (F.is_ragged && (column + count <= 0 || column >= sizes.mask.keys));
      return is_unmasked && span.covers(first_key, count);
    }
  };

  QueryRow query_row(const Sequence& sequence, int query, int head) const {
    const u64 index = sequence.index;
    return {sizes,
            span(sequence, query),
            F.has_bias ? bias + sizes.bias.row_offset(index, head, query) : nullptr,
            F.has_mask ? mask + sizes.mask.row_offset(index, head, query_coordinates(sequence, query)[0]) : nullptr,
            F.has_segments ? key_segments + index * sizes.keys : nullptr,
            F.has_segments ? query_segments[index * sizes.queries + min(query, sizes.queries - 1)] : 0,
            first_masked_key(sequence)};
  }

  // A `Normaliser` ends a softmax: it divides by the denominator, sink included. A row that saw no key gives zeros.
  struct Normaliser {
    float factor, log_sum_exp;
    bool is_empty;

    float operator()(float value) const { return is_empty ? 0 : value * factor; }
  };

  // Returns the normaliser of a row whose probabilities, relative to `row_max`, came to `row_sum`.
  Normaliser normaliser(const Sequence& sequence, int head, float row_max, float row_sum) const {
    const float sink = sinks ? to_log2_units(sinks[sizes.sinks.row_offset(sequence.index, head, 0)]) : kMasked;
    const float largest = fmaxf(row_max, sink), rescale = fast_exp2(row_max - largest);
    const float total =
        sequence.has_missing_keys ? from_bits(kNanBits) : fmaf(row_sum, rescale, fast_exp2(sink - largest));
    return {rescale * fast_reciprocal(total), from_log2_units(largest + __log2f(total)),
            row_sum == 0 && !sequence.has_missing_keys};
  }
};

// A `RowMax` is the logit that an online softmax's probabilities are relative to. It may lag `kRescaleThreshold` behind
// the largest logit so far, so that the accumulators seldom need rescaling.
template <int kRescaleThreshold>
struct RowMax {
  float value = kLowest;

  bool needs_rescale(float logit) const { return logit > value + kRescaleThreshold; }

  // Raises the max to `logit` if that is larger, and returns the factor by which to rescale the accumulators.
  float update(float logit) {
    const float earlier = value;
    value = fmaxf(value, logit);
    return fast_exp2(earlier - value);
  }
};

}  // namespace jbs::attention
