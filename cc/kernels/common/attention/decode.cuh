// The decode kernel computes attention for a few queries, where the time goes to reading keys and values.
//
// A query row is one head of one query. A CTA takes up to `kRows` query rows of one GQA group (the heads that share a
// KV head), and one split of the batch's keys (split_kv.cuh). A step is the `kStep` keys that a warp takes at once, and
// the warps take the steps round-robin.
//
// Keys and values go from global memory straight into the registers of `mma.sync`. Both matmuls are transposed, so that
// the query rows are the MMA's N of 8. Its M of 16 is keys in the first, and channels in the second. A dot product may
// take its channels in any order, so each thread reads whole runs of them (qkv_reader.cuh).
//
// For each chunk of keys, the warps wait for each other only twice: until the queries are in shared memory, and before
// they merge their results.
//
// On Hopper, a few short sequences need no merge kernel. The warps of a cluster of CTAs then share a sequence's steps,
// and merge their results through the cluster's shared memory.
#pragma once

#include "common/attention/merge.cuh"
#include "common/attention/operands.cuh"
#include "common/attention/rotation.cuh"
#include "common/ptx/mbarrier_cluster.cuh"
#include "common/util/pitched.cuh"

namespace jbs::attention {

// `DecodeConfig` is the shape of a CTA. jax_blockscale/backends/cuda/attention/decode.py chooses it.
struct DecodeConfig {
  int warps;
  int key_tiles;    // the tiles of 16 keys in a step
  int query_tiles;  // the tiles of 8 query rows in a CTA
  int cluster;      // the CTAs that share a whole sequence
};

// `DecodeAttention` is a CTA's work on one chunk of one sequence's keys. T is the type of the MMAs' operands.
template <DecodeConfig D, class T, Features F, class Bias, class Query, class Keys, class Values>
class DecodeAttention {
  static constexpr int kStep = 16 * D.key_tiles, kRows = 8 * D.query_tiles, kKeyStride = F.is_cache ? 1 : F.kv_heads;
  static constexpr int kKeySlices = F.head_size / 16, kValueSlices = F.value_size / 16;

  // A `RowFragment` is what one thread holds of a key or a value that `kLanes` threads share. Its runs are of up to 16
  // bytes, and each is either whole scale blocks or lies within one.
  template <class Reader, int kChannels, int kLanes>
  struct RowFragment {
    static constexpr int kOwn = kChannels / kLanes;
    static constexpr int kRun = smaller(kOwn & -kOwn, Reader::kBits == 6 ? 16 : 128 / Reader::kBits);
    static constexpr int kRuns = kOwn / kRun;

    typename Reader::template Run<kRun> runs[kRuns];

    static int column(int lane, int run) { return (run * kLanes + lane) * kRun; }
    void load(const Reader& reader, Row row, int lane) {
      static_for<kRuns>([&](int run) { runs[run] = reader.template load<kRun, true>(row, column(lane, run)); });
    }
  };
  using KeyFragment = RowFragment<Keys, F.head_size, 4>;
  using ValueFragment = RowFragment<Values, F.value_size, 8>;
  using KeyOperand = Operand<Keys, T, F.terms, false>;
  using ValueOperand = Operand<Values, T, F.terms, false>;
  using QueryOperand = Operand<PlainReader<Query, F.head_size, F.head_size>, T, F.terms, false>;
  using Logits = Vector<float, 4>[D.key_tiles][D.query_tiles];

 public:
  // The CTA takes the query rows from `first_row` on. They are numbered by query, and then by head within `kv_head`'s
  // group.
  __forceinline__ DecodeAttention(const Problem<F, Bias>& problem, const Keys& keys, const Values& values,
                                  const Sequence& sequence, int kv_head, int first_row)
      : problem_(problem),
        keys_(keys),
        values_(values),
        sequence_(sequence),
        kv_head_(kv_head),
        first_row_(first_row) {}

  // Attends to the keys in `span`, and calls `write(query, head, vector, partial)` for each four channels of the
  // result.
  __forceinline__ void run(const Pitched<Query>& query, const auto& rotation, Span span, auto write) {
    mainloop<false>(span, [&] {
      load_queries(query, rotation);
      __syncthreads();
    });
    // Trained models hardly ever have extreme MX scales, so a warp that has met one just starts again on the slow path.
    if constexpr (Keys::kHasExtremeScales || Values::kHasExtremeScales) {
      if (__any_sync(~0u, extremity_ > kModerateScales)) mainloop<true>(span, [] {});
    }
    merge_warps(write);
  }

 private:
  // Runs the online softmax over this warp's steps of `span`. `prepare` runs while the first keys are in flight.
  template <bool kIsSlowPath>
  __forceinline__ void mainloop(Span span, auto prepare) {
    constexpr int kStride = kStep * D.warps * D.cluster;
    const auto locate = [&](int first) { return problem_.locate(sequence_, span.nearest(first + lane())); };
    static_for<2 * D.query_tiles>([&](int i) {
      row_max_[i] = {};
      row_sum_[i] = 0;
    });
    static_for<D.query_tiles * kValueSlices>([&](int i) { out_[i / kValueSlices][i % kValueSlices] = {}; });

    // Prologue: load the first step's keys, and look up the second step's pages.
    const Span unmasked = problem_.common_span(sequence_);
    int first = span.start + (threadIdx.x / 32 * D.cluster + rank()) * kStep;
    Step step = step_at(locate(first));
    PageSlot next = locate(first + kStride);
    problem_.wait_for_keys();
    load_keys(step);
    prepare();
    for (; first < span.end; first += kStride) {
      // Once the keys have arrived, start loading the values.
      load_values(after(key_fragments_[0], step));

      // Compute the logits while the values are in flight.
      Logits logits;
      multiply_keys<kIsSlowPath>(logits);
      transform_and_mask(logits, first, unmasked.covers(first, kStep), factor<Keys, kIsSlowPath>());

      // Once the values have arrived, start loading the next keys, and look up the pages after those.
      step = step_at(next);
      load_keys(after(value_fragments_[0], step));
      next = locate(first + 2 * kStride);

      // Update the softmax, and add the values, while the next keys are in flight.
      update_row_max(logits);
      multiply_values<kIsSlowPath>(logits);
    }
  }

  // Decodes two elements into an MMA operand's word. The slow path takes one more instruction for each pair, but defers
  // no factor, and so is right for any MX scale.
  template <class Operand, bool kIsSlowPath>
  __forceinline__ static auto pair(const auto& first, int i, const auto& second, int j) {
    if constexpr (kIsSlowPath && Operand::Reader::kHasExtremeScales) return Operand::pair(first, i, second, j, 1.f);
    return Operand::pair(first, i, second, j);
  }
  // Returns the factor that `pair` has left out.
  template <class Reader, bool kIsSlowPath>
  static constexpr float factor() {
    return kIsSlowPath && Reader::kHasExtremeScales ? 1 : Reader::kDeferredFactor;
  }

  // Records how extreme the fragments' MX scales are, so that `run` can tell whether the fast path was right.
  template <class Reader, int kChannels, int kLanes, int kCount>
  __forceinline__ void note_scales(const RowFragment<Reader, kChannels, kLanes> (&fragments)[kCount]) {
    if constexpr (Reader::kHasExtremeScales) {
      constexpr int kRuns = RowFragment<Reader, kChannels, kLanes>::kRuns;
      static_for<kCount * kRuns>(
          [&](int i) { extremity_ = max(extremity_, scale_extremity(fragments[i / kRuns].runs[i % kRuns].scales)); });
    }
  }

  static int rank() { return blockIdx.x % D.cluster; }
  static int lane() { return threadIdx.x % 32; }
  static int mma_row() { return lane() / 4; }
  static int quad_lane() { return lane() % 4; }
  int query_of(int row) const { return (first_row_ + row) / F.gqa_group(); }
  int head_of(int row) const { return kv_head_ * F.gqa_group() + (first_row_ + row) % F.gqa_group(); }

  // Returns this lane's query operands for two slices of 16 channels, which are in the same order as the keys'
  // channels. They stay in shared memory, since registers are better spent on loads in flight.
  static Vector<u32, 4>& queries(int term, int tile, int two_slices, int of_lane = lane()) {
    __shared__ Vector<u32, 4> operands[QueryOperand::kTerms][D.query_tiles][kKeySlices / 2][32];
    return operands[term][tile][two_slices][of_lane];
  }

  u32 token_of(int row) const {
    return problem_.token_index(sequence_, min(query_of(row), problem_.written_queries(sequence_) - 1));
  }

  __forceinline__ void load_queries(const Pitched<Query>& query, NoRotation) const {
    constexpr int kRun = KeyFragment::kRun;
    for (int task = threadIdx.x / 32; task < D.query_tiles * KeyFragment::kRuns; task += D.warps) {
      const int tile = task / KeyFragment::kRuns, index = task % KeyFragment::kRuns, row = 8 * tile + mma_row();
      const typename QueryOperand::Reader reader{query.row(token_of(row))};
      const auto run = reader.template load<kRun>(head_of(row), KeyFragment::column(quad_lane(), index));
      static_for<kRun / 2>([&](int pair) {
        const u32 i = first_of_pair<Keys>(pair), word = index * (kRun / 2) + pair;
        const auto terms = QueryOperand::pair(run, i, run, i + Keys::kPairStride);
        static_for<QueryOperand::kTerms>([&](int term) { queries(term, tile, word / 4)[word % 4] = terms[term]; });
      });
    }
  }

  // Conditions the queries on the way. A warp takes a whole row, and puts each channel where the function above would.
  __forceinline__ void load_queries(const Pitched<Query>& query, const Rotation<F.head_size, false>& rotation) const {
    constexpr int kOwn = F.head_size / 32, kRun = KeyFragment::kRun, kStride = Keys::kPairStride;
    const int first = lane() * kOwn;
    const auto gains = rotation.template load<kOwn>(sequence_.index * F.kv_heads + kv_head_, first);
    for (int row = threadIdx.x / 32; row < kRows; row += D.warps) {
      const typename QueryOperand::Reader reader{query.row(token_of(row))};
      auto run = reader.template load<kOwn>(head_of(row), first);
      const auto rotated = rotation.template apply<Query>(reader.template floats<kOwn>(run, 1), gains, first);
      run = __builtin_bit_cast(decltype(run), narrow<Query>(rotated));
      static_for<kOwn>([&](int own) {
        const u32 channel = first + own, i = channel % kRun, of_lane = row % 8 * 4 + channel / kRun % 4;
        const u32 word = channel / kRun / 4 * (kRun / 2) + i / (2 * kStride) * kStride + i % kStride;
        const auto terms = QueryOperand::pair(run, own, run, own);
        static_for<QueryOperand::kTerms>([&](int term) {
          reinterpret_cast<u16*>(&queries(term, row / 8, word / 4, of_lane)[word % 4])[i / kStride % 2] = terms[term];
        });
      });
    }
  }

  // A `Step` says where a warp's keys lie: each lane has the row index of one key in `rows`. In most steps the rows are
  // evenly spaced, and a thread then needs only one address.
  struct Step {
    u32 rows, first_row;
    bool is_even;
  };

  Step step_at(PageSlot page_slot) const {
    const u32 rows = problem_.kv_row_index(page_slot, kv_head_), first_row = __shfl_sync(~0u, rows, 0);
    return {rows, first_row, bool(__all_sync(~0u, lane() >= kStep || rows == first_row + lane() * kKeyStride))};
  }

  // Returns `step` with a false dependency on `loaded`, so that loads from it start only when that has arrived.
  Step after(const auto& loaded, Step step) const {
    const u32 zero = zero_after(loaded, problem_.sizes.batch);
    return {step.rows + zero, step.first_row + zero, step.is_even};
  }

  // Loads fragment i from the step's key number `own + further(i)`.
  template <class Loaded, int kCount>
  __forceinline__ static void load(Loaded (&fragments)[kCount], const auto& from, const Step& step, int own,
                                   auto further, int lane) {
    if (step.is_even) {
      static_for<kCount>(
          [&](int i) { fragments[i].load(from, {step.first_row + own * kKeyStride, further(i) * kKeyStride}, lane); });
    } else {
      static_for<kCount>([&](int i) { fragments[i].load(from, __shfl_sync(~0u, step.rows, own + further(i)), lane); });
    }
  }

  __forceinline__ void load_keys(const Step& step) {
    key_scales_ = keys_.row_scale(step.rows);
    load(key_fragments_, keys_, step, mma_row(), [](int i) { return 8 * i; }, quad_lane());
  }

  __forceinline__ void load_values(const Step& step) {
    value_scales_ = values_.row_scale(step.rows);
    load(value_fragments_, values_, step, 2 * quad_lane(), [](int i) { return i / 2 * 8 + i % 2; }, mma_row());
  }

  // Computes K times Q transposed. A thread's four logits of an MMA are two query rows' for one key, and then the same
  // rows' for the key eight further on.
  template <bool kIsSlowPath>
  __forceinline__ void multiply_keys(Logits& logits) {
    note_scales(key_fragments_);
    static_for<D.key_tiles * D.query_tiles>([&](int i) { logits[i % D.key_tiles][i / D.key_tiles] = {}; });
    Vector<u32, 4> own[D.query_tiles][QueryOperand::kTerms];
    static_for<kKeySlices * D.key_tiles>([&](int step) {
      const int key_tile = step % D.key_tiles, slice = step / D.key_tiles;
      Vector<u32, 4> operand[KeyOperand::kTerms];
      static_for<4>([&](int n) {
        const int index = 2 * slice + n / 2, i = first_of_pair<Keys>(index % (KeyFragment::kRun / 2));
        const auto& run = key_fragments_[2 * key_tile + n % 2].runs[index / (KeyFragment::kRun / 2)];
        const auto terms = pair<KeyOperand, kIsSlowPath>(run, i, run, i + Keys::kPairStride);
        static_for<KeyOperand::kTerms>([&](int term) { operand[term][n] = terms[term]; });
      });
      static_for<D.query_tiles>([&](int tile) {
        Pair<u32> columns[QueryOperand::kTerms];
        static_for<QueryOperand::kTerms>([&](int term) {
          if (step % (2 * D.key_tiles) == 0) own[tile][term] = load_shared(queries(term, tile, slice / 2));
          columns[term] = {own[tile][term][slice % 2 * 2], own[tile][term][slice % 2 * 2 + 1]};
        });
        add_terms<T, F.terms>(logits[key_tile][tile], operand, columns);
      });
    });
  }

  // Applies the scale, the soft cap, the bias and the mask. If `is_unmasked`, all of the step's keys are inside every
  // query's window and length, and before any that a mask covers.
  __forceinline__ void transform_and_mask(Logits& logits, int first, bool is_unmasked, float key_factor) const {
    const auto each = [&](auto change) {
      static_for<4 * D.key_tiles * D.query_tiles>([&](int n) {
        const int key_group = n / (2 * D.query_tiles), i = n % (2 * D.query_tiles);
        float& logit = logits[key_group / 2][i / 2][key_group % 2 * 2 + i % 2];
        logit = change(logit, problem_.query_row(sequence_, query_of(own_row(i)), head_of(own_row(i))), key_group);
      });
    };
    float scales[2 * D.key_tiles];
    static_for<2 * D.key_tiles>([&](int key_group) {
      const float own = problem_.sizes.scale * key_factor * key_scales_;
      scales[key_group] = Keys::kHasRowScales ? __shfl_sync(~0u, own, 8 * key_group + mma_row()) : own;
    });
    const auto key = [&](int key_group) { return first + 8 * key_group + mma_row(); };
    each([&](float logit, const auto& row, int key_group) {
      return row.transformed(logit * scales[key_group], key(key_group));
    });
    if (is_unmasked && !F.has_segments) return;
    each([&](float logit, const auto& row, int key_group) {
      return row.sees(key(key_group), row.segment_of(key(key_group))) ? logit : kMasked;
    });
  }

  // Returns the query row that this thread's row max and row sum number `i` belong to.
  static int own_row(int i) { return i / 2 * 8 + 2 * quad_lane() + i % 2; }

  // Raises the row maxima and rescales the accumulators, but only if some logit of the warp is past the threshold.
  __forceinline__ void update_row_max(const Logits& logits) {
    float largest[2 * D.query_tiles];
    bool needs_rescale = false;
    static_for<2 * D.query_tiles>([&](int i) {
      largest[i] = kLowest;
      static_for<2 * D.key_tiles>(
          [&](int n) { largest[i] = fmaxf(largest[i], logits[n / 2][i / 2][n % 2 * 2 + i % 2]); });
      needs_rescale |= row_max_[i].needs_rescale(largest[i]);
    });
    if (!__any_sync(~0u, needs_rescale)) return;
    static_for<2 * D.query_tiles>([&](int i) {
      static_for<3>([&](int level) { largest[i] = fmaxf(largest[i], __shfl_xor_sync(~0u, largest[i], 4 << level)); });
      const float rescale = row_max_[i].update(largest[i]);
      row_sum_[i] *= rescale;
      static_for<2 * kValueSlices>([&](int n) { out_[i / 2][n / 2][n % 2 * 2 + i % 2] *= rescale; });
    });
  }

  // Turns the logits into probabilities, and adds V transposed times those to `out_`. The values' row scales go into
  // the probabilities, of which there are fewer.
  template <bool kIsSlowPath>
  __forceinline__ void multiply_values(const Logits& logits) {
    note_scales(value_fragments_);
    static_for<D.key_tiles>([&](int key_tile) {
      Pair<u32> weights[D.query_tiles][F.terms];
      static_for<2>([&](int half) {
        const float own = value_scales_ * factor<Values, kIsSlowPath>();
        const float scale = Values::kHasRowScales ? __shfl_sync(~0u, own, 16 * key_tile + 8 * half + mma_row()) : own;
        static_for<D.query_tiles>([&](int tile) {
          Pair<float> scaled;
          static_for<2>([&](int i) {
            const float probability = fast_exp2(logits[key_tile][tile][2 * half + i] - row_max_[2 * tile + i].value);
            row_sum_[2 * tile + i] += probability;
            scaled[i] = probability * scale;
          });
          const auto terms = probability_terms<T, F.terms>(scaled);
          static_for<F.terms>([&](int term) { weights[tile][term][half] = transposed(terms[term]); });
        });
      });
      static_for<kValueSlices>([&](int slice) {
        Vector<u32, 4> operand[ValueOperand::kTerms];
        static_for<4>([&](int n) {
          const int channel = 2 * slice + n % 2, run = channel / ValueFragment::kRun, i = channel % ValueFragment::kRun;
          const ValueFragment* two_keys = &value_fragments_[4 * key_tile + n / 2 * 2];
          const auto terms = pair<ValueOperand, kIsSlowPath>(two_keys[0].runs[run], i, two_keys[1].runs[run], i);
          static_for<ValueOperand::kTerms>([&](int term) { operand[term][n] = terms[term]; });
        });
        static_for<D.query_tiles>([&](int tile) { add_terms<T, F.terms>(out_[tile][slice], operand, weights[tile]); });
      });
    });
  }

  // Merges the warps' partials through shared memory, in a fixed order, and hands the results to `write`.
  __forceinline__ void merge_warps(auto write) {
    __shared__ StoredPartial<F.value_size> by_warp[D.warps][kRows];
    static_for<2 * D.query_tiles>([&](int i) {
      Partial partial{row_max_[i].value, row_sum_[i]};
      static_for<3>([&](int level) { partial.row_sum += __shfl_xor_sync(~0u, partial.row_sum, 4 << level); });
      static_for<kValueSlices / 2>([&](int vector) {
        static_for<4>([&](int n) { partial.out[n] = out_[i / 2][2 * vector + n / 2][n % 2 * 2 + i % 2]; });
        const int column =
            ValueFragment::column(mma_row(), 4 * vector / ValueFragment::kRun) + 4 * vector % ValueFragment::kRun;
        by_warp[threadIdx.x / 32][own_row(i)].write(column / 4, partial);
      });
    });
    __syncthreads();

    const int rows = min(problem_.written_queries(sequence_) * F.gqa_group() - first_row_, kRows);
    const auto finish = [&](int row, int vector, const Partial& sum) {
      write(query_of(row), head_of(row), vector, sum);
    };
    if constexpr (D.cluster == 1) {
      add_partials(by_warp, rows, finish);
    } else {
      // The CTAs take the rows in turn. None may be written to before it has started, which `decode` has announced.
      __shared__ StoredPartial<F.value_size> by_cta[D.cluster][ceil_div(kRows, D.cluster)];
      sm90::cluster_wait();
      add_partials(by_warp, rows, [&](int row, int vector, const Partial& sum) {
        sm90::twin_of(by_cta[rank()][row / D.cluster], row % D.cluster).write(vector, sum);
      });
      sm90::cluster_sync();
      add_partials(by_cta, ceil_div(rows - rank(), D.cluster),
                   [&](int turn, int vector, const Partial& sum) { finish(turn * D.cluster + rank(), vector, sum); });
    }
  }

  // Adds up the partials of each of the first `rows`, and calls `visit(row, vector, sum)`.
  template <int kCount, int kCapacity>
  __forceinline__ static void add_partials(const StoredPartial<F.value_size> (&partials)[kCount][kCapacity], int rows,
                                           auto visit) {
    constexpr int kVectors = F.value_size / 4;
    for (int index = threadIdx.x; index < rows * kVectors; index += 32 * D.warps) {
      const int row = index / kVectors, vector = index % kVectors;
      Partial sum = partials[0][row].read(vector), others[kCount - 1];
      static_for<kCount - 1>([&](int i) { others[i] = partials[i + 1][row].read(vector); });
      sum.add(others);
      visit(row, vector, sum);
    }
  }

  const Problem<F, Bias>& problem_;
  const Keys keys_;
  const Values values_;
  const Sequence sequence_;
  const int kv_head_, first_row_;

  KeyFragment key_fragments_[2 * D.key_tiles];
  ValueFragment value_fragments_[4 * D.key_tiles];
  float key_scales_, value_scales_;  // the row scales of this lane's key and value
  u32 extremity_ = 0;                // the greatest `scale_extremity` of any MX scale so far

  RowMax<8> row_max_[2 * D.query_tiles];
  float row_sum_[2 * D.query_tiles];
  Vector<float, 4> out_[D.query_tiles][kValueSlices];
};

// Brings a sequence's first keys and values into L2, while the kernels that write its new ones still run. Too many
// would only delay those kernels, so all the CTAs share a fixed number of rows.
template <DecodeConfig D, Features F, class Bias>
__forceinline__ void prefetch_first_keys(Problem<F, Bias> guess, const auto& keys, const auto& values, int index,
                                         int kv_head) {
  constexpr int kRows = 16384;
  guess.peeks = true;
  const Sequence sequence = guess.sequence(index);
  const Span span = guess.span(sequence, 0, guess.sizes.queries);
  const int count = min(span.end - span.start, int(kRows / gridDim.x * D.cluster));
  for (int i = blockIdx.x % D.cluster * blockDim.x + threadIdx.x; i < count; i += D.cluster * blockDim.x) {
    const u32 row = guess.kv_row_index(guess.locate(sequence, span.start + i), kv_head);
    keys.prefetch(row);
    values.prefetch(row);
  }
}

// Runs the decode kernel. If `partials` is nullptr, no sequence is cut. Otherwise the sequences that lie in several
// splits leave their results in `partials`, and `merge` must follow.
template <DecodeConfig D, class T, Features F, class Bias, class Query, class Keys, class Values>
__forceinline__ void decode(const Problem<F, Bias>& problem, Pitched<Query> query, const auto& rotation,
                            const Keys& keys, const Values& values, int splits, bool prefetches, auto* out,
                            float* log_sum_exp, auto partials) {
  constexpr int kRows = 8 * D.query_tiles;
  constexpr bool kSplitsKv = !kSame<decltype(partials), decltype(nullptr)>;
  const u32 row_blocks = ceil_div(problem.sizes.queries * F.gqa_group(), kRows), split_blocks = row_blocks * F.kv_heads;
  const u32 split = blockIdx.x / D.cluster / split_blocks, own = blockIdx.x / D.cluster % split_blocks;
  static_assert(D.cluster == 1 || !(kSplitsKv || F.is_ragged));

  const auto attend = [&](const KvChunk& chunk) __attribute__((always_inline)) {
    DecodeAttention<D, T, F, Bias, Query, Keys, Values> decoder(problem, keys, values, chunk.sequence, own / row_blocks,
                                                                own % row_blocks * kRows);
    decoder.run(query, rotation, chunk.keys, [&](int token, int head, int vector, const Partial& partial) {
      if (chunk.starts && chunk.ends) {
        write_output(problem, chunk.sequence, token * F.heads + head, vector, partial, out, log_sum_exp);
      } else if constexpr (kSplitsKv) {
        auto& stored = partials[(partial_index(split, chunk.starts) * problem.sizes.queries + token) * F.heads + head];
        stored.write(vector, partial);
      }
    });
  };
  if constexpr (D.cluster > 1) sm90::cluster_arrive();
  if (!kSplitsKv && !F.is_ragged && prefetches) prefetch_first_keys<D>(problem, keys, values, split, own / row_blocks);
  // The merge kernel reads the lengths before it waits, so it may start only once they are written.
  if constexpr (!F.is_ragged) pdl_wait();
  pdl_launch_dependents();
  if constexpr (kSplitsKv) {
    SplitKv<16 * D.key_tiles, D.warps, F, Bias>(problem, splits).for_each_chunk(split, attend);
  } else {
    for_each_whole_sequence(problem, split, gridDim.x / split_blocks, attend);
  }
  problem.wait_for_keys();
}

}  // namespace jbs::attention
