// The plan kernel checks a ragged step's sequences, and says where each token goes and which kernel attends to it. Its
// rules must stay those of jax_blockscale/problems/ragged_step.py.
//
// A step is these kernels, each launched with PDL:
// 1. This one writes each token's target, and two lists of entries (problem.cuh). A sequence with few new tokens is
//    short, and its entries are the decode kernel's. The long ones' are the flash kernel's.
// 2. store.cuh stores the new tokens, and sorts the long entries. It lets the next kernel start only once this one has
//    finished. So any later kernel may at once read the short entries, and the counts of both lists.
// 3. The decode, merge and flash kernels follow, each of which waits before it reads the pool.
#pragma once

#include "common/attention/problem.cuh"

namespace jbs::attention {

// A token's target is the pool's row for its first KV head, or one of these if it is not stored. They name its result.
constexpr int kZeroTarget = -1, kNanTarget = -2;

struct StepSizes {
  int tokens, sequences;
  int most_short;  // the most new tokens that a short sequence has
};

// A `StepPlan` is what the plan kernel writes.
struct StepPlan {
  int* targets;
  Entries* short_entries;
  Entries* long_entries;  // the store kernel fills in its list, from `unsorted`
  Sequence* unsorted;
};

// A `StepPlanner` is a CTA's work on a few neighbouring sequences. It reads the offsets of all the sequences before
// them, and so waits for no other CTA. An entry has up to `kShortQueries` or `kLongQueries`.
//
// Its instructions are not in the cache when it starts, and every later kernel waits for it. So few loops are unrolled.
template <int kThreads, int kShortQueries, int kLongQueries, Features F, class Bias>
class StepPlanner {
 public:
  __forceinline__ StepPlanner(const Problem<F, Bias>& problem, const StepSizes& step, const int* offsets, StepPlan plan)
      : problem_(problem), step_(step), offsets_(offsets), plan_(plan) {}

  // Plans `count` sequences in each CTA. The tokens after the last sequence's count as one more.
  __forceinline__ void run(int count) {
    pdl_launch_dependents();
    const int first = blockIdx.x * count;
#pragma unroll 1
    for (int index = first; index < min(first + count, step_.sequences); ++index) plan_sequence(index);
    if (blockIdx.x < gridDim.x - 1) return;

    pass(step_.sequences);
    mark_unused(step_.tokens, highest_);
    if (threadIdx.x > 0) return;
    plan_.short_entries->count = short_entries_;
    plan_.long_entries->count = long_entries_;
    plan_.long_entries->taken = 0;
  }

 private:
  // `Offsets` has a sequence's first token and the end of its last, as the caller gave them.
  struct Offsets {
    int start, end;
    bool is_ordered;

    // Returns the end of the tokens that the sequence claims, or zero if it claims none.
    int claim() const { return is_ordered && start < end ? end : 0; }
    // Returns the number of its queries. It has none if the earlier sequences' claims `reach` into its own.
    int queries(int reach) const { return is_ordered && start >= reach ? end - start : 0; }
  };

  Offsets offsets_of(int index) const {
    const int start = __ldg(&offsets_[index]), end = __ldg(&offsets_[index + 1]);
    return {start, end, 0 <= start && start <= end && end <= step_.tokens};
  }

  bool is_short(int queries) const { return queries <= step_.most_short; }
  int entry_count(u32 queries) const {
    return is_short(queries) ? (queries + kShortQueries - 1) / kShortQueries
                             : (queries + kLongQueries - 1) / kLongQueries;
  }

  // Adds the sequences before number `end` to the totals. Each warp does so for itself, with a sequence in each lane.
  __forceinline__ void pass(int end) {
#pragma unroll 1
    for (int first = passed_; first < end; first += 32) {
      const int index = first + threadIdx.x % 32;
      const Offsets own = index < end ? offsets_of(index) : Offsets{};
      const int queries = own.queries(max(reach_, earlier_max(own.claim())));
      const int entries = entry_count(queries);
      short_entries_ += __reduce_add_sync(~0u, is_short(queries) ? entries : 0);
      long_entries_ += __reduce_add_sync(~0u, is_short(queries) ? 0 : entries);
      reach_ = max(reach_, __reduce_max_sync(~0u, own.claim()));
      highest_ = max(highest_, __reduce_max_sync(~0u, max(own.start, own.end)));
    }
    passed_ = end;
  }

  // Writes a sequence's entries, and the targets of the tokens from the earlier claims' end to that of its own.
  __forceinline__ void plan_sequence(int index) {
    const Offsets own = offsets_of(index);
    const int keys = __ldg(&problem_.key_lengths[index]);
    pass(index);
    const int queries = own.queries(reach_);
    const bool is_valid =
        queries > 0 && queries <= keys && keys <= problem_.sizes.keys && has_pages(index, queries, keys);
    mark_unused(is_valid ? own.start : own.claim(), step_.tokens);

#pragma unroll 4
    for (int query = threadIdx.x; is_valid && query < queries; query += kThreads) {
      plan_.targets[own.start + query] = problem_.kv_row_index(problem_.locate({index}, keys - queries + query), 0);
    }

    // The later sequences' entries are placed without a look at this one's pages, so it has its entries even if it is
    // not valid. They are cut from the last query back, which leaves any partial one the fewest keys.
    Sequence* entries =
        is_short(queries) ? &plan_.short_entries->list[0] + short_entries_ : plan_.unsorted + long_entries_;
    const int size = is_short(queries) ? kShortQueries : kLongQueries, first_new_key = keys - queries;
#pragma unroll 1
    for (int number = threadIdx.x; number < entry_count(queries); number += kThreads) {
      const int end = queries - number * size, first = max(end - size, 0);
      Sequence entry{
          .index = index, .queries = end - first, .has_missing_keys = !is_valid, .first_token = own.start + first};
      if (is_valid) {
        entry.keys = first_new_key + end;
        entry.offset = first_new_key + first;
        entry.first_new_key = first_new_key;
        entry.new_tokens = queries;
      }
      entries[number] = entry;
    }
  }

  // Returns whether the pool has the page of every key that a sequence's queries see. The whole CTA must call this.
  __forceinline__ bool has_pages(int index, int queries, int keys) const {
    const int first_key = max(keys - queries - problem_.sizes.window_left, 0);
    u32 highest = 0;
#pragma unroll 8
    for (int page = first_key / F.page_size + threadIdx.x; page <= (keys - 1) / F.page_size; page += kThreads) {
      highest = max(highest, problem_.locate({index}, page * F.page_size).page);
    }
    return __syncthreads_and(highest < problem_.sizes.pages);
  }

  // Marks the tokens from `reach_` to `end` as no valid sequence's. Those that lie before the first sequence, or at or
  // after `padding`, give zeros.
  __forceinline__ void mark_unused(int end, int padding) const {
    const Offsets first = offsets_of(0);
#pragma unroll 1
    for (int token = reach_ + threadIdx.x; token < end; token += kThreads) {
      plan_.targets[token] = token >= padding || (first.is_ordered && token < first.start) ? kZeroTarget : kNanTarget;
    }
  }

  const Problem<F, Bias>& problem_;
  const StepSizes& step_;
  const int* offsets_;
  const StepPlan plan_;

  // These are totals over the first `passed_` sequences.
  int passed_ = 0, short_entries_ = 0, long_entries_ = 0;
  int reach_ = 0;    // the greatest claim
  int highest_ = 0;  // the greatest offset
};

}  // namespace jbs::attention
