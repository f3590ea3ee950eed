// Split-KV shares out a batch's keys evenly among the decode kernel's CTAs, however the sequences' lengths differ.
//
// The sequences are laid end to end and cut into splits of equal cost. So a split is the end of one sequence, some
// whole ones, and the start of another. A chunk is what one split has of one sequence. A chunk that is not a whole
// sequence gives a partial, which merge.cuh joins with the others.
#pragma once

#include "common/attention/problem.cuh"

namespace jbs::attention {

struct KvChunk {
  Sequence sequence;
  Span keys;
  bool starts, ends;  // whether the chunk has the sequence's start, and its end
};

// A `SplitRange` is the splits that one sequence lies in.
struct SplitRange {
  int sequence, first_split, splits;
};

// Returns where a chunk's partial is stored. Each split has two places: one for a sequence that began in an earlier
// split, and one for a sequence that `starts` in it.
inline u32 partial_index(u32 split, bool starts) { return 2 * split + starts; }

// Visits the chunks of one of `count` splits that cut no sequence. There is a split for each sequence, except in a
// ragged step, where the number of entries is not known at launch.
template <Features F, class Bias>
__forceinline__ void for_each_whole_sequence(const Problem<F, Bias>& problem, int split, int count, auto visit) {
  for (int index = split; !F.is_ragged || index < problem.batch(); index += count) {
    const Sequence sequence = problem.sequence(index);
    visit(KvChunk{sequence, problem.span(sequence, 0, problem.sizes.queries), true, true});
    if constexpr (!F.is_ragged) return;
  }
}

// `SplitKv` works out the splits from the lengths on the device. Costs are in steps of `kStep` keys, which a CTA's
// `kWarps` warps share. Each warp works out the splits for itself, so all of its lanes must make each call.
template <int kStep, int kWarps, Features F, class Bias>
class SplitKv {
 public:
  __forceinline__ SplitKv(const Problem<F, Bias>& problem, int count)
      : problem_(problem), batch_(problem.batch()), count_(count) {
    int total = 0, longest = 0;
#pragma unroll 1
    for (int first = 0; first < batch_; first += 64) {  // two loads are in flight, since each may miss the cache
      const int costs[] = {lane_cost(first), lane_cost(first + 32)};
      total += __reduce_add_sync(~0u, costs[0] + costs[1]);
      longest = max(longest, __reduce_max_sync(~0u, max(costs[0], costs[1])));
    }
    quota_ = max(ceil_div(total, count), 2 * kWarps);
    if (batch_ == 0 || batch_ > count) return;

    // Sequences of about one length each get the same whole number of splits, so that no split starts a second one.
    const int each = min(ceil_div(longest, quota_), count / batch_), steps = max(ceil_div(longest - kWarps, each), 1);
    if (steps <= quota_ + max(each == 1 ? quota_ / 8 : 0, kWarps)) {
      quota_ = steps;
      least_cost_ = each * steps;
      start_cost_ = 0;
    }
  }

  __forceinline__ void for_each_chunk(int split, auto visit) const {
    auto [index, start] = seek(split * quota_, batch_);
    for (start -= split * quota_; index < batch_ && start < quota_; ++index) {
      const Sequence sequence = problem_.sequence(index);
      const Span all = span_of(sequence);
      const int end = start + cost_of(all);
      const auto key_at = [&](int cost) {
        return min(max(cost - start - start_cost_, 0) * kStep, all.end - all.start);
      };
      const KvChunk chunk{
          sequence, {all.start + key_at(0), all.start + key_at(min(end, quota_))}, start >= 0, end <= quota_};
      start = end;
      visit(chunk);
    }
  }

  // Returns the splits of the sequence that a merge CTA's `slot` stands for. There is a slot for each sequence, or if
  // there are fewer splits than that, for the last sequence that starts in each split. A slot with no sequence gives no
  // splits.
  __forceinline__ SplitRange split_range(int slot) const {
    const auto [index, start] = batch_ <= count_ ? seek(count_ * quota_, slot) : seek((slot + 1) * quota_ - 1, batch_);
    if (index >= batch_ || (batch_ > count_ && start < slot * quota_)) return {};
    return {index, start / quota_, ceil_div(start % quota_ + cost_of(span_of(problem_.sequence(index))), quota_)};
  }

 private:
  struct Start {
    int index, cost;
  };

  // Returns the sequence in which `cost` falls, but none after number `last`, and the cost of all those before it.
  __forceinline__ Start seek(int cost, int last) const {
    if (least_cost_ > 0) {  // then every sequence has that cost
      const int index = min(cost / least_cost_, last);
      return {index, index * least_cost_};
    }
    Start start{};
    for (int passed = 32; passed == 32; start.index += passed) {
      const int own = lane_cost(start.index), end = start.cost + running_sum(own);
      const bool is_before = end <= cost && start.index + int(threadIdx.x % 32) < last;
      passed = __popc(__ballot_sync(~0u, is_before));
      start.cost += __reduce_add_sync(~0u, is_before ? own : 0);
    }
    return start;
  }

  Span span_of(const Sequence& sequence) const { return problem_.span(sequence, 0, problem_.sizes.queries); }
  // Starting a sequence costs one step of every warp, which also gives an empty sequence a split.
  int cost_of(Span span) const {
    return max(start_cost_ + ceil_div(max(span.end - span.start, 0), kStep), least_cost_);
  }

  int lane_cost(int first) const {
    const int index = first + threadIdx.x % 32;
    return cost_of(span_of(problem_.sequence(max(min(index, batch_ - 1), 0)))) * (index < batch_);
  }

  const Problem<F, Bias>& problem_;
  int batch_;
  int count_;  // the number of splits
  int quota_;  // the cost of one split
  int start_cost_ = kWarps;
  int least_cost_ = 0;  // the least that a sequence counts for
};

}  // namespace jbs::attention
