// Shares out a batch's keys evenly, however its sequences' lengths differ. They are laid end to end and cut into
// splits of equal cost, so a split is the end of one sequence, some whole ones, and the start of another.
#pragma once

#include "common/attention/problem.cuh"

namespace jbs::attention {

// What a split has of one sequence.
struct Piece {
  Sequence sequence;
  Span keys;
  bool starts, ends;
};

// The splits that a sequence lies in. There is one for each sequence, or if that is fewer, for the last sequence that
// starts in each split.
struct alignas(16) Cut {
  int sequence, first_split, splits;
};

// Of a piece that is not a whole sequence, among two for each split.
inline u32 part_index(u32 split, bool starts) { return 2 * split + starts; }

// Cuts fall between rounds of `kRound` keys. Each warp works them out for itself.
template <int kRound, Features F, class Bias>
struct Splits {
  const Problem<F, Bias>& problem;
  int count;

  // `cuts` must be null in all but one thread for each split.
  __forceinline__ void for_each_piece(u32 split, Cut* cuts, auto visit) const {
    const int batch = problem.sizes.batch;
    u32 total = 0, longest = 0;
    for (int first = 0; first < batch; first += 32) {
      const u32 cost = lane_cost(first, 0);
      total += __reduce_add_sync(~0u, cost), longest = max(longest, __reduce_max_sync(~0u, cost));
    }
    u32 quota = max((total + count - 1) / count, kLeastQuota), least = 0;
    // Sequences that are nearly a split each are not worth cutting.
    if (batch <= count && longest <= quota + quota / 8) quota = least = longest;

    // `start` is where sequence `index` starts, relative to this split.
    int index = 0, start = -split * quota;
    for (int passed = 32; passed == 32 && index < batch; index += passed) {
      const u32 cost = lane_cost(index, least);
      const bool is_before = start + int(running_sum(cost)) <= 0;
      passed = __popc(__ballot_sync(~0u, is_before));
      start += __reduce_add_sync(~0u, is_before ? cost : 0);
    }

    if (cuts != nullptr && batch > count) cuts[split] = {};
    for (; index < batch && start < int(quota); ++index) {
      const Sequence sequence = problem.sequence(index);
      const Span all = span_of(sequence);
      const int end = start + max(cost_of(all), least), skipped = max(-start - 1, 0),
                taken = min(end, int(quota)) - start - 1;
      if (cuts != nullptr && start >= 0)
        cuts[batch > count ? split : index] = {index, int(split), ceil_div(end, quota)};
      const Span keys{all.start + skipped * kRound, all.start + min(taken * kRound, all.end - all.start)};
      const Piece piece{sequence, keys, start >= 0, end <= int(quota)};
      start = end;
      visit(piece);
    }
  }

 private:
  static constexpr u32 kLeastQuota = 3;

  Span span_of(const Sequence& sequence) const { return problem.span(sequence, 0, problem.sizes.queries); }
  // Starting a sequence costs as much as a round, which also gives an empty one a split.
  static u32 cost_of(Span span) { return 1 + ceil_div(max(span.end - span.start, 0), kRound); }

  u32 lane_cost(int first, u32 least) const {
    const int index = first + threadIdx.x % 32;
    return index < problem.sizes.batch ? max(cost_of(span_of(problem.sequence(index))), least) : 0;
  }
};

}  // namespace jbs::attention
