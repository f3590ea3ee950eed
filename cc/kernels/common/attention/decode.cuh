// Attention for a few queries, which is bound by reading the keys and values.
//
// A block takes some queries of the heads that share a key head, and one split of the batch's keys. Its warps take
// steps of those in turn, from global memory straight into MMA operands, and meet only at the end. Keys are the MMA's
// 16 rows and queries its 8 columns. Channels may be in any order, so a thread reads whole runs of them.
#pragma once

#include "common/attention/merge.cuh"
#include "common/attention/operands.cuh"

namespace jbs::attention {

// Mirrors Config in jax_blockscale/backends/cuda/attention/decode.py.
struct Decoding {
  int warps, slabs, query_tiles;  // a slab is 16 keys, and a tile 8 queries' heads
};

template <Decoding D, class T, Features F, class Bias, class Query, class Keys, class Values>
class Decoder {
  static constexpr int kHeadSize = F.head_size, kStep = 16 * D.slabs, kLines = 8 * D.query_tiles;
  static constexpr int kSlices = kHeadSize / 16, kKeyRows = F.is_cache ? 1 : F.kv_heads;

  // What a thread reads of a row that `kLanes` share: 16 bytes at a time, where that is whole blocks or within one.
  template <class Rows, int kLanes>
  struct Share {
    static constexpr int kRun = smaller(kHeadSize / kLanes, Rows::kBits == 6 ? 16 : 128 / Rows::kBits);
    static constexpr int kRuns = kHeadSize / kLanes / kRun;

    typename Rows::template Run<kRun> runs[kRuns];

    static int column(int lane, int run) { return (run * kLanes + lane) * kRun; }
    void load(const Rows& rows, Row row, int lane) {
      static_for<kRuns>([&](int run) { runs[run] = rows.template load<kRun, true>(row, column(lane, run)); });
    }
  };
  using KeyShare = Share<Keys, 4>;
  using ValueShare = Share<Values, 8>;
  using KeyOperand = Operand<Keys, T, F.terms, false>;
  using ValueOperand = Operand<Values, T, F.terms, false>;
  using QueryOperand = Operand<PlainRows<Query, kHeadSize, kHeadSize>, T, F.terms, false>;
  using Logits = Vector<float, 4>[D.slabs][D.query_tiles];

 public:
  // It takes the lines from `first_line` on, which count each query's heads of `kv_head` in turn.
  __forceinline__ Decoder(const Problem<F, Bias>& problem, const Keys& keys, const Values& values,
                          const Sequence& sequence, int kv_head, int first_line)
      : problem_(problem),
        keys_(keys),
        values_(values),
        sequence_(sequence),
        kv_head_(kv_head),
        first_line_(first_line) {}

  // Calls `write(query, head, quad, partial)` with its results over `span`.
  __forceinline__ void run(const Query* query, Span span, auto write) {
    sweep<false>(span, [&] { load_queries(query), __syncthreads(); });
    // Trained models hardly ever have extreme MX scales, so a warp that has met one just starts again, carefully.
    if constexpr (Keys::kHasExtremeScales || Values::kHasExtremeScales) {
      if (__any_sync(~0u, extremity_ > kModerateScales)) sweep<true>(span, [] {});
    }
    gather(write);
  }

 private:
  // `prepare` runs while the first keys are on their way.
  template <bool kIsCareful>
  __forceinline__ void sweep(Span span, auto prepare) {
    constexpr int kStride = kStep * D.warps;
    const auto place = [&](int first) { return problem_.place(sequence_, span.nearest(first + lane())); };
    static_for<2 * D.query_tiles>([&](int i) { tops_[i] = {}, sums_[i] = 0; });
    static_for<D.query_tiles * kSlices>([&](int i) { out_[i / kSlices][i % kSlices] = {}; });

    const Span open = problem_.common_span(sequence_);
    int first = span.start + threadIdx.x / 32 * kStep;
    Step step = step_at(place(first));
    Place next = place(first + kStride);
    load_keys(step);
    prepare();
    for (; first < span.end; first += kStride) {
      load_values(after(key_shares_[0], step));
      Logits logits;
      multiply_keys<kIsCareful>(logits);
      adjust(logits, first, open.covers(first, kStep), factor<Keys, kIsCareful>());
      step = step_at(next);
      load_keys(after(value_shares_[0], step));
      next = place(first + 2 * kStride);
      follow_tops(logits);
      multiply_values<kIsCareful>(logits);
    }
  }

  // The careful way takes one more instruction for each pair, and leaves nothing out of an MX value.
  template <class Operand, bool kIsCareful>
  __forceinline__ static auto pair(const auto& first, int i, const auto& second, int j) {
    if constexpr (kIsCareful && Operand::Rows::kHasExtremeScales) return Operand::pair(first, i, second, j, 1.f);
    return Operand::pair(first, i, second, j);
  }
  template <class Rows, bool kIsCareful>
  static constexpr float factor() {
    return kIsCareful && Rows::kHasExtremeScales ? 1 : Rows::kFactor;
  }

  template <class Rows, int kLanes, int kCount>
  __forceinline__ void note_scales(const Share<Rows, kLanes> (&shares)[kCount]) {
    if constexpr (Rows::kHasExtremeScales) {
      constexpr int kRuns = Share<Rows, kLanes>::kRuns;
      static_for<kCount * kRuns>(
          [&](int i) { extremity_ = max(extremity_, scale_extremity(shares[i / kRuns].runs[i % kRuns].scales)); });
    }
  }

  static int lane() { return threadIdx.x % 32; }
  static int mma_row() { return lane() / 4; }
  static int quad_lane() { return lane() % 4; }
  int query_of(int line) const { return (first_line_ + line) / F.group(); }
  int head_of(int line) const { return kv_head_ * F.group() + (first_line_ + line) % F.group(); }

  // A lane's operands for two slices, with channels in the order of the keys'. Registers are better spent on loads.
  static Vector<u32, 4>& queries(int term, int tile, int two_slices) {
    __shared__ Vector<u32, 4> operands[QueryOperand::kTerms][D.query_tiles][kSlices / 2][32];
    return operands[term][tile][two_slices][lane()];
  }

  __forceinline__ void load_queries(const Query* query) const {
    constexpr int kRun = KeyShare::kRun;
    for (int task = threadIdx.x / 32; task < D.query_tiles * KeyShare::kRuns; task += D.warps) {
      const int tile = task / KeyShare::kRuns, index = task % KeyShare::kRuns, line = 8 * tile + mma_row();
      const u32 row = problem_.query_row(sequence_, min(query_of(line), problem_.sizes.queries - 1), head_of(line));
      const typename QueryOperand::Rows rows{query};
      const auto run = rows.template load<kRun>(row, KeyShare::column(quad_lane(), index));
      static_for<kRun / 2>([&](int pair) {
        const u32 i = first_of_pair<Keys>(pair), word = index * (kRun / 2) + pair;
        const auto terms = QueryOperand::pair(run, i, run, i + Keys::kApart);
        static_for<QueryOperand::kTerms>([&](int term) { queries(term, tile, word / 4)[word % 4] = terms[term]; });
      });
    }
  }

  // Each lane has the row of one key. In most steps they are evenly spaced, and a thread needs one address.
  struct Step {
    u32 rows, first_row;
    bool is_even;
  };

  Step step_at(Place place) const {
    const u32 rows = problem_.key_row(place, kv_head_), first_row = __shfl_sync(~0u, rows, 0);
    return {rows, first_row, bool(__all_sync(~0u, lane() >= kStep || rows == first_row + lane() * kKeyRows))};
  }

  Step after(const auto& loaded, Step step) const {
    const u32 zero = zero_after(loaded, problem_.sizes.batch);
    return {step.rows + zero, step.first_row + zero, step.is_even};
  }

  // Share i is of the key `own + further(i)`.
  template <class Own, int kCount>
  __forceinline__ static void load(Own (&shares)[kCount], const auto& from, const Step& step, int own, auto further,
                                   int lane) {
    if (step.is_even) {
      static_for<kCount>(
          [&](int i) { shares[i].load(from, {step.first_row + own * kKeyRows, further(i) * kKeyRows}, lane); });
    } else {
      static_for<kCount>([&](int i) { shares[i].load(from, __shfl_sync(~0u, step.rows, own + further(i)), lane); });
    }
  }

  __forceinline__ void load_keys(const Step& step) {
    key_scales_ = keys_.row_scale(step.rows);
    load(key_shares_, keys_, step, mma_row(), [](int i) { return 8 * i; }, quad_lane());
  }

  __forceinline__ void load_values(const Step& step) {
    value_scales_ = values_.row_scale(step.rows);
    load(value_shares_, values_, step, 2 * quad_lane(), [](int i) { return i / 2 * 8 + i % 2; }, mma_row());
  }

  // A thread's four logits are two lines' for one key, and then for the key eight on.
  template <bool kIsCareful>
  __forceinline__ void multiply_keys(Logits& logits) {
    note_scales(key_shares_);
    static_for<D.slabs * D.query_tiles>([&](int i) { logits[i % D.slabs][i / D.slabs] = {}; });
    Vector<u32, 4> own[D.query_tiles][QueryOperand::kTerms];
    static_for<kSlices * D.slabs>([&](int step) {
      const int slab = step % D.slabs, slice = step / D.slabs;
      Vector<u32, 4> operand[KeyOperand::kTerms];
      static_for<4>([&](int n) {
        const int index = 2 * slice + n / 2, i = first_of_pair<Keys>(index % (KeyShare::kRun / 2));
        const auto& run = key_shares_[2 * slab + n % 2].runs[index / (KeyShare::kRun / 2)];
        const auto terms = pair<KeyOperand, kIsCareful>(run, i, run, i + Keys::kApart);
        static_for<KeyOperand::kTerms>([&](int term) { operand[term][n] = terms[term]; });
      });
      static_for<D.query_tiles>([&](int tile) {
        Pair<u32> columns[QueryOperand::kTerms];
        static_for<QueryOperand::kTerms>([&](int term) {
          if (step % (2 * D.slabs) == 0) own[tile][term] = load_shared(queries(term, tile, slice / 2));
          columns[term] = {own[tile][term][slice % 2 * 2], own[tile][term][slice % 2 * 2 + 1]};
        });
        add_terms<T, F.terms>(logits[slab][tile], operand, columns);
      });
    });
  }

  __forceinline__ void adjust(Logits& logits, int first, bool is_open, float key_factor) const {
    const auto each = [&](auto change) {
      static_for<4 * D.slabs * D.query_tiles>([&](int n) {
        const int eighth = n / (2 * D.query_tiles), i = n % (2 * D.query_tiles);
        float& logit = logits[eighth / 2][i / 2][eighth % 2 * 2 + i % 2];
        logit = change(logit, problem_.line(sequence_, query_of(own_line(i)), head_of(own_line(i))), eighth);
      });
    };
    float scales[2 * D.slabs];
    static_for<2 * D.slabs>([&](int eighth) {
      const float own = problem_.sizes.scale * key_factor * key_scales_;
      scales[eighth] = Keys::kHasRowScales ? __shfl_sync(~0u, own, 8 * eighth + mma_row()) : own;
    });
    const auto key = [&](int eighth) { return first + 8 * eighth + mma_row(); };
    each(
        [&](float logit, const auto& line, int eighth) { return line.rewritten(logit * scales[eighth], key(eighth)); });
    if (is_open && !F.has_mask && !F.has_segments) return;
    each([&](float logit, const auto& line, int eighth) {
      return line.sees(key(eighth), line.segment_of(key(eighth))) ? logit : kHidden;
    });
  }

  static int own_line(int i) { return i / 2 * 8 + 2 * quad_lane() + i % 2; }

  __forceinline__ void follow_tops(const Logits& logits) {
    float largest[2 * D.query_tiles];
    bool is_passed = false;
    static_for<2 * D.query_tiles>([&](int i) {
      largest[i] = kLowest;
      static_for<2 * D.slabs>([&](int n) { largest[i] = fmaxf(largest[i], logits[n / 2][i / 2][n % 2 * 2 + i % 2]); });
      is_passed |= tops_[i].is_passed_by(largest[i]);
    });
    if (!__any_sync(~0u, is_passed)) return;
    static_for<2 * D.query_tiles>([&](int i) {
      static_for<3>([&](int level) { largest[i] = fmaxf(largest[i], __shfl_xor_sync(~0u, largest[i], 4 << level)); });
      const float kept = tops_[i].raise(largest[i]);
      sums_[i] *= kept;
      static_for<2 * kSlices>([&](int n) { out_[i / 2][n / 2][n % 2 * 2 + i % 2] *= kept; });
    });
  }

  template <bool kIsCareful>
  __forceinline__ void multiply_values(const Logits& logits) {
    note_scales(value_shares_);
    static_for<D.slabs>([&](int slab) {
      Pair<u32> weights[D.query_tiles][F.terms];
      static_for<2>([&](int half) {
        const float own = value_scales_ * factor<Values, kIsCareful>();
        const float scale = Values::kHasRowScales ? __shfl_sync(~0u, own, 16 * slab + 8 * half + mma_row()) : own;
        static_for<D.query_tiles>([&](int tile) {
          Pair<float> scaled;
          static_for<2>([&](int i) {
            const float probability = fast_exp2(logits[slab][tile][2 * half + i] - tops_[2 * tile + i].value);
            sums_[2 * tile + i] += probability, scaled[i] = probability * scale;
          });
          const auto terms = probability_terms<T, F.terms>(scaled);
          static_for<F.terms>([&](int term) { weights[tile][term][half] = transposed(terms[term]); });
        });
      });
      static_for<kSlices>([&](int slice) {
        Vector<u32, 4> operand[ValueOperand::kTerms];
        static_for<4>([&](int n) {
          const int channel = 2 * slice + n % 2, run = channel / ValueShare::kRun, i = channel % ValueShare::kRun;
          const ValueShare* two_keys = &value_shares_[4 * slab + n / 2 * 2];
          const auto terms = pair<ValueOperand, kIsCareful>(two_keys[0].runs[run], i, two_keys[1].runs[run], i);
          static_for<ValueOperand::kTerms>([&](int term) { operand[term][n] = terms[term]; });
        });
        static_for<D.query_tiles>([&](int tile) { add_terms<T, F.terms>(out_[tile][slice], operand, weights[tile]); });
      });
    });
  }

  __forceinline__ void gather(auto write) {
    __shared__ Part<kHeadSize> by_warp[D.warps][kLines];
    static_for<2 * D.query_tiles>([&](int i) {
      Partial partial{tops_[i].value, sums_[i]};
      static_for<3>([&](int level) { partial.sum += __shfl_xor_sync(~0u, partial.sum, 4 << level); });
      static_for<kSlices / 2>([&](int quad) {
        static_for<4>([&](int n) { partial.out[n] = out_[i / 2][2 * quad + n / 2][n % 2 * 2 + i % 2]; });
        const int column = ValueShare::column(mma_row(), 4 * quad / ValueShare::kRun) + 4 * quad % ValueShare::kRun;
        by_warp[threadIdx.x / 32][own_line(i)].write(column / 4, partial);
      });
    });
    __syncthreads();

    const int lines = min(problem_.sizes.queries * F.group() - first_line_, kLines);
    for (int index = threadIdx.x; index < lines * kHeadSize / 4; index += 32 * D.warps) {
      const int line = index / (kHeadSize / 4), quad = index % (kHeadSize / 4);
      Partial whole = by_warp[0][line].read(quad), others[D.warps - 1];
      static_for<D.warps - 1>([&](int warp) { others[warp] = by_warp[warp + 1][line].read(quad); });
      whole.add(others);
      write(query_of(line), head_of(line), quad, whole);
    }
  }

  const Problem<F, Bias>& problem_;
  const Keys keys_;
  const Values values_;
  const Sequence sequence_;
  const int kv_head_, first_line_;

  KeyShare key_shares_[2 * D.slabs];
  ValueShare value_shares_[4 * D.slabs];
  float key_scales_, value_scales_;
  u32 extremity_ = 0;  // the greatest of any MX scale so far

  Top<8> tops_[2 * D.query_tiles];
  float sums_[2 * D.query_tiles];
  Vector<float, 4> out_[D.query_tiles][kSlices];
};

// Where `parts` is nullptr, each sequence is a split. Otherwise `merge` must follow, for those that were cut.
template <Decoding D, class T, Features F, class Bias, class Query, class Keys, class Values>
__forceinline__ void decode(const Problem<F, Bias>& problem, const Query* query, const Keys& keys, const Values& values,
                            int splits, auto* out, float* log_sum_exp, auto parts) {
  constexpr int kLines = 8 * D.query_tiles;
  constexpr bool kCuts = !kSame<decltype(parts), decltype(nullptr)>;
  const u32 chunks = ceil_div(problem.sizes.queries * F.group(), kLines), split_blocks = chunks * F.kv_heads;
  const u32 split = blockIdx.x / split_blocks, own = blockIdx.x % split_blocks;

  const auto attend = [&](const Piece& piece) __attribute__((always_inline)) {
    Decoder<D, T, F, Bias, Query, Keys, Values> decoder(problem, keys, values, piece.sequence, own / chunks,
                                                        own % chunks * kLines);
    decoder.run(query, piece.keys, [&](int token, int head, int quad, const Partial& partial) {
      if (piece.starts && piece.ends) {
        finish(problem, piece.sequence, token * F.heads + head, quad, partial, out, log_sum_exp);
      } else if constexpr (kCuts) {
        parts[(part_index(split, piece.starts) * problem.sizes.queries + token) * F.heads + head].write(quad, partial);
      }
    });
  };
  if constexpr (kCuts) {
    allow_next_kernel();
    Splits<16 * D.slabs, D.warps, F, Bias>(problem, splits).for_each_piece(split, attend);
  } else {
    const Sequence sequence = problem.sequence(split);
    attend({sequence, problem.span(sequence, 0, problem.sizes.queries), true, true});
  }
}

}  // namespace jbs::attention
