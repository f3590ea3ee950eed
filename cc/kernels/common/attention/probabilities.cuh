// A tile's probabilities, which never leave registers.
//
// One MMA leaves its products in `staged`, where `stage` turns them into probabilities. On Hopper the next MMA
// meanwhile still reads the tile before from `operand`. `cast` then moves them there. A thread has two lines, its
// halves.
#pragma once

#include "common/attention/operands.cuh"
#include "common/attention/problem.cuh"
#include "common/ptx/warpgroup.cuh"
#include "common/util/numerics.cuh"

namespace jbs::attention {

constexpr int half_of(int index) { return index / 2 % 2; }

// Calls `visit(index, line, key)` for each of a thread's logits.
template <int kKeys>
__forceinline__ void for_each_logit(const auto& lines, int first_key, auto visit) {
  const int own = first_key + first_token();
  static_for<kKeys / 2>([&](int i) { visit(i, lines[half_of(i)], own + i / 4 * 8 + i % 2); });
}

// Only tiles at the edge of some line or segment pay for this.
template <Features F, int kKeys, class T>
__forceinline__ void hide(T (&logits)[kKeys / 2], const auto& lines, int first_key, T hidden) {
  bool sees_all = !F.has_mask && lines[0].span.covers(first_key, kKeys) && lines[1].span.covers(first_key, kKeys);
  int segments[ceil_div(kKeys, 32)] = {};  // of the keys, spread over the lanes
  if constexpr (F.has_segments) {
    const int common = __shfl_sync(~0u, lines[0].segment, 0);
    sees_all &= lines[0].segment == common && lines[1].segment == common;
    static_for<ceil_div(kKeys, 32)>([&](int i) {
      segments[i] = lines[0].segment_of(first_key + 32 * i + threadIdx.x % 32);
      sees_all &= segments[i] == common;
    });
  }
  if (__all_sync(~0u, sees_all)) return;
  static_for<kKeys / 4>([&](int n) {
    const int column = n / 2 * 8 + n % 2 + first_token();
    const int segment = F.has_segments ? __shfl_sync(~0u, segments[n / 8], column) : 0;
    static_for<2>([&](int half) {
      T& logit = logits[n / 2 * 4 + 2 * half + n % 2];
      logit = lines[half].sees(first_key + column, segment) ? logit : hidden;
    });
  });
}

// In bfloat16 or float16, relative to each line's top.
template <Features F, int kKeys, class T>
struct Probabilities {
  Accumulator<kKeys> staged;
  Fragment operand[kKeys / 16][F.terms];

  Top<8> tops[2];
  Pair<float> sums{};  // of this thread's keys
  bool has_risen;      // if so, for the whole warp, the results so far must be multiplied by the `factors`
  Pair<float> factors;

  __forceinline__ void stage(const auto& lines, int first_key) {
    float scale = lines[0].sizes.scale;
    auto& logits = staged.values;
    if constexpr (F.rewrites_logits()) {
      for_each_logit<kKeys>(lines, first_key, [&](int i, const auto& line, int key) {
        logits[i] = line.rewritten(logits[i] * scale, key);
      });
      scale = 1;
    }
    hide<F, kKeys>(logits, lines, first_key, kHidden);

    Vector<float, 4> largest{logits[0], logits[1], logits[2], logits[3]};
    static_for<kKeys / 2 - 4>([&](int i) { largest[i % 4] = fmaxf(largest[i % 4], logits[i + 4]); });
    const Pair<float> own{fmaxf(largest[0], largest[1]) * scale, fmaxf(largest[2], largest[3]) * scale};
    has_risen = __any_sync(~0u, tops[0].is_passed_by(own[0]) || tops[1].is_passed_by(own[1]));
    if (has_risen) {
      static_for<2>([&](int half) { sums[half] *= factors[half] = tops[half].raise(max_of_lanes<4>(own[half])); });
    }
    static_for<kKeys / 2>([&](int i) {
      logits[i] = fast_exp2(fmaf(logits[i], scale, -tops[half_of(i)].value));
      sums[half_of(i)] += logits[i];
    });
  }

  __forceinline__ void cast() {
    static_for<kKeys / 4>([&](int i) {
      const auto terms = probability_terms<T, F.terms>({staged.values[2 * i], staged.values[2 * i + 1]});
      static_for<F.terms>([&](int term) { operand[i / 4][term][i % 4] = terms[term]; });
    });
  }
};

// In E4M3, relative to the largest of each line in this tile, from integer products. A code is a logarithm in eighths
// of a binade, so a logit's distance from that largest gives it with no exponential. Nothing can overflow, and the
// instruction that packs codes takes negative ones to zero.
template <Features F, int kKeys>
struct Probabilities<F, kKeys, float8_e4m3fn> {
  static constexpr int kTopCode = 120, kTopExponent = 8;

  Accumulator<kKeys, int> staged;
  Fragment operand[kKeys / 32];
  Pair<float> staged_tops, operand_tops;

  // A logit is a product times its line's scale, plus a shift that the tops leave out unless logits are rewritten.
  __forceinline__ void stage(const auto& lines, int first_key, Pair<float> scales, Pair<float> shifts) {
    if constexpr (F.has_cap || F.has_bias) {
      stage_floats(lines, first_key, scales, shifts);
    } else {
      stage_integers(lines, first_key, scales);
    }
  }

  __forceinline__ void cast() {
    static_for<kKeys / 8>([&](int i) {
      const int* codes = &staged.values[i / 2 * 8 + i % 2 * 2];
      operand[i / 4][i % 4] = pack_bytes(codes[0], codes[1], pack_bytes(codes[4], codes[5], 0));
    });
    operand_tops = staged_tops;
  }

 private:
  __forceinline__ void stage_integers(const auto& lines, int first_key, Pair<float> scales) {
    constexpr int kBelowAll = -(1 << 23);
    auto& products = staged.values;
    hide<F, kKeys>(products, lines, first_key, -(1 << 30));

    Vector<int, 4> largest{kBelowAll, kBelowAll, kBelowAll, kBelowAll};
    static_for<kKeys / 4>(
        [&](int i) { largest[i % 4] = __vimax3_s32(largest[i % 4], products[2 * i], products[2 * i + 1]); });
    Pair<int> tops{max(largest[0], largest[2]), max(largest[1], largest[3])};
    static_for<4>([&](int i) { tops[i % 2] = max(tops[i % 2], __shfl_xor_sync(~0u, tops[i % 2], 1 << i / 2)); });
    static_for<2>([&](int half) {
      const int top = tops[half];
      staged_tops[half] = top == kBelowAll ? kHidden : top * scales[half];
      // Read as floats, small integers are subnormals, on which one instruction multiplies, adds and rounds down.
      const float slope = fminf(-8 * scales[half], -0x1p-100f);
      static_for<kKeys / 4>([&](int n) {
        int& product = products[n / 2 * 4 + 2 * half + n % 2];
        product = to_bits(__fmaf_rd(from_bits(top - product), slope, from_bits(kTopCode)));
      });
    });
  }

  __forceinline__ void stage_floats(const auto& lines, int first_key, Pair<float> scales, Pair<float> shifts) {
    float logits[kKeys / 2];
    for_each_logit<kKeys>(lines, first_key, [&](int i, const auto& line, int key) {
      logits[i] = line.rewritten(fmaf(staged.values[i], scales[half_of(i)], shifts[half_of(i)]), key);
    });
    hide<F, kKeys>(logits, lines, first_key, kHidden);

    staged_tops = {kLowest, kLowest};
    static_for<kKeys / 2>([&](int i) { staged_tops[half_of(i)] = max_or_nan(staged_tops[half_of(i)], logits[i]); });
    static_for<2>([&](int half) { staged_tops[half] = max_of_lanes<4>(staged_tops[half]); });
    static_for<kKeys / 2>([&](int i) {
      staged.values[i] = to_bits(__fmaf_rd(logits[i] - staged_tops[half_of(i)], from_bits(8), from_bits(kTopCode)));
    });
  }
};

}  // namespace jbs::attention
