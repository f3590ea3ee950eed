// `Probabilities` is P, a tile's softmax numerators, which never leave registers between attention's two matmuls.
//
// The first matmul leaves its result in `scores`, where `exponentiate` turns it into probabilities. `cast` then moves
// them to `operand`, for the second matmul. The two steps are apart because on Hopper the previous tile's second matmul
// is still reading `operand` during `exponentiate`.
//
// As in any MMA accumulator, a thread has parts of two query rows, eight apart. `half` is 0 or 1, and picks one of
// them.
#pragma once

#include "common/attention/operands.cuh"
#include "common/attention/problem.cuh"
#include "common/ptx/warpgroup.cuh"
#include "common/util/numerics.cuh"

namespace jbs::attention {

// Returns which of a thread's two query rows an accumulator's element `index` belongs to.
constexpr int half_of(int index) { return index / 2 % 2; }

// Calls `visit(index, row, key)` for each of a thread's logits.
template <int kKeys>
__forceinline__ void for_each_logit(const auto& rows, int first_key, auto visit) {
  const int own = first_key + fragment_column();
  static_for<kKeys / 2>([&](int i) { visit(i, rows[half_of(i)], own + i / 4 * 8 + i % 2); });
}

// Sets the logits of keys that their query does not see to `masked`. Without a dense mask, only the tiles at the edge
// of a window, a length or a segment pay for this.
template <Features F, int kKeys, class T>
__forceinline__ void apply_mask(T (&logits)[kKeys / 2], const auto& rows, int first_key, T masked) {
  bool sees_all = rows[0].sees_all(first_key, kKeys) && rows[1].sees_all(first_key, kKeys);
  int segments[ceil_div(kKeys, 32)] = {};  // the keys' segment ids, spread over the lanes
  if constexpr (F.has_segments) {
    const int common = __shfl_sync(~0u, rows[0].segment, 0);
    sees_all &= rows[0].segment == common && rows[1].segment == common;
    static_for<ceil_div(kKeys, 32)>([&](int i) {
      segments[i] = rows[0].segment_of(first_key + 32 * i + threadIdx.x % 32);
      sees_all &= segments[i] == common;
    });
  }
  if (__all_sync(~0u, sees_all)) return;
  static_for<kKeys / 4>([&](int n) {
    const int column = n / 2 * 8 + n % 2 + fragment_column();
    const int segment = F.has_segments ? __shfl_sync(~0u, segments[n / 8], column) : 0;
    static_for<2>([&](int half) {
      T& logit = logits[n / 2 * 4 + 2 * half + n % 2];
      logit = rows[half].sees(first_key + column, segment) ? logit : masked;
    });
  });
}

// These are the probabilities in bfloat16 or float16. They are relative to each query row's running max.
template <Features F, int kKeys, class T>
struct Probabilities {
  Accumulator<kKeys> scores;
  Fragment operand[kKeys / 16][F.terms];

  RowMax<8> row_max[2];
  Pair<float> row_sum{};  // the sum over this thread's keys only
  bool needs_rescale;     // true for the whole warp if the output so far must be multiplied by `rescale`
  Pair<float> rescale;

  __forceinline__ void exponentiate(const auto& rows, int first_key) {
    // Transform and mask the logits. Where scaling is the only transform, it is left to the exponential's FMA.
    float scale = rows[0].sizes.scale;
    auto& logits = scores.values;
    if constexpr (F.transforms_logits()) {
      for_each_logit<kKeys>(rows, first_key, [&](int i, const auto& row, int key) {
        logits[i] = row.transformed(logits[i] * scale, key);
      });
      scale = 1;
    }
    apply_mask<F, kKeys>(logits, rows, first_key, kMasked);

    // Update the row max, if any row of the warp has passed the threshold.
    Vector<float, 4> largest{logits[0], logits[1], logits[2], logits[3]};
    static_for<kKeys / 2 - 4>([&](int i) { largest[i % 4] = fmaxf(largest[i % 4], logits[i + 4]); });
    const Pair<float> own{fmaxf(largest[0], largest[1]) * scale, fmaxf(largest[2], largest[3]) * scale};
    needs_rescale = __any_sync(~0u, row_max[0].needs_rescale(own[0]) || row_max[1].needs_rescale(own[1]));
    if (needs_rescale) {
      static_for<2>([&](int half) {
        rescale[half] = row_max[half].update(max_of_lanes<4>(own[half]));
        row_sum[half] *= rescale[half];
      });
    }

    // Exponentiate, and add to the row sum.
    static_for<kKeys / 2>([&](int i) {
      logits[i] = fast_exp2(fmaf(logits[i], scale, -row_max[half_of(i)].value));
      row_sum[half_of(i)] += logits[i];
    });
  }

  __forceinline__ void cast() {
    static_for<kKeys / 4>([&](int i) {
      const auto terms = probability_terms<T, F.terms>({scores.values[2 * i], scores.values[2 * i + 1]});
      static_for<F.terms>([&](int term) { operand[i / 4][term][i % 4] = terms[term]; });
    });
  }
};

// These are the probabilities in E4M3, from integer scores. They are relative to each query row's max within the tile.
//
// An E4M3 code is roughly a logarithm in eighths of a binade, so a logit's distance from that max gives the code with
// no exponential. Nothing can overflow, and the instruction that packs the codes clamps negative ones to zero.
template <Features F, int kKeys>
struct Probabilities<F, kKeys, float8_e4m3fn> {
  static constexpr int kMaxCode = 120;    // the code of a tile's largest probability
  static constexpr int kMaxExponent = 8;  // the log2 of that code's value

  Accumulator<kKeys, int> scores;
  Fragment operand[kKeys / 32];
  Pair<float> tile_max, operand_max;  // the maxima that `scores` and `operand` are relative to

  // Turns `scores` into codes. A logit is a score times its row's scale, plus its row's shift. `tile_max` includes the
  // shift only if there is a soft cap or a bias.
  __forceinline__ void exponentiate(const auto& rows, int first_key, Pair<float> scales, Pair<float> shifts) {
    if constexpr (F.has_soft_cap || F.has_bias) {
      exponentiate_floats(rows, first_key, scales, shifts);
    } else {
      exponentiate_integers(rows, first_key, scales);
    }
  }

  __forceinline__ void cast() {
    static_for<kKeys / 8>([&](int i) {
      const int* codes = &scores.values[i / 2 * 8 + i % 2 * 2];
      operand[i / 4][i % 4] = pack_bytes(codes[0], codes[1], pack_bytes(codes[4], codes[5], 0));
    });
    operand_max = tile_max;
  }

 private:
  __forceinline__ void exponentiate_integers(const auto& rows, int first_key, Pair<float> scales) {
    constexpr int kBelowAll = -(1 << 23);
    auto& dots = scores.values;
    apply_mask<F, kKeys>(dots, rows, first_key, -(1 << 30));

    Vector<int, 4> largest{kBelowAll, kBelowAll, kBelowAll, kBelowAll};
    static_for<kKeys / 4>([&](int i) { largest[i % 4] = __vimax3_s32(largest[i % 4], dots[2 * i], dots[2 * i + 1]); });
    Pair<int> largest_dots{max(largest[0], largest[2]), max(largest[1], largest[3])};
    static_for<4>([&](int i) {
      largest_dots[i % 2] = max(largest_dots[i % 2], __shfl_xor_sync(~0u, largest_dots[i % 2], 1 << i / 2));
    });
    static_for<2>([&](int half) {
      const int largest_dot = largest_dots[half];
      tile_max[half] = largest_dot == kBelowAll ? kMasked : largest_dot * scales[half];
      // Read as floats, small integers are subnormals, on which one instruction multiplies, adds and rounds down.
      const float slope = fminf(-8 * scales[half], -0x1p-100f);
      static_for<kKeys / 4>([&](int n) {
        int& dot = dots[n / 2 * 4 + 2 * half + n % 2];
        dot = to_bits(__fmaf_rd(from_bits(largest_dot - dot), slope, from_bits(kMaxCode)));
      });
    });
  }

  __forceinline__ void exponentiate_floats(const auto& rows, int first_key, Pair<float> scales, Pair<float> shifts) {
    float logits[kKeys / 2];
    for_each_logit<kKeys>(rows, first_key, [&](int i, const auto& row, int key) {
      logits[i] = row.transformed(fmaf(scores.values[i], scales[half_of(i)], shifts[half_of(i)]), key);
    });
    apply_mask<F, kKeys>(logits, rows, first_key, kMasked);

    tile_max = {kLowest, kLowest};
    static_for<kKeys / 2>([&](int i) { tile_max[half_of(i)] = max_or_nan(tile_max[half_of(i)], logits[i]); });
    static_for<2>([&](int half) { tile_max[half] = max_of_lanes<4>(tile_max[half]); });
    static_for<kKeys / 2>([&](int i) {
      scores.values[i] = to_bits(__fmaf_rd(logits[i] - tile_max[half_of(i)], from_bits(8), from_bits(kMaxCode)));
    });
  }
};

}  // namespace jbs::attention
