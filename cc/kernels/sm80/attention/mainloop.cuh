// A warp's two products, for 16-bit operands and for 8-bit ones. It has a softmax for each slab of 16 queries.
#pragma once

#include "common/attention/smem_tile.cuh"
#include "common/attention/softmax.cuh"
#include "sm80/instructions.cuh"

namespace jbs::attention {

using namespace sm80;

// Mirrors Config in jax_blockscale/backends/cuda/sm80/attention/flash.py, which explains each field.
struct Flash {
  int keys, channels, warps, slabs;

  constexpr int queries() const { return 16 * slabs * warps; }
  int first_query(int slab = 0) const { return 16 * (threadIdx.x / 32 * slabs + slab); }
};

// `Loader` says how many terms each operand has.
template <Flash C, Features F, class T, class Loader>
struct WideProducts {
  static constexpr bool kAlignsTiles = false;
  static constexpr int kQueryTerms = Loader::Queries::kTerms, kKeyTerms = Loader::Keys::kTerms,
                       kValueTerms = Loader::Values::kTerms;

  struct Shared {
    Panels<C.queries(), kQueryTerms * F.head_size> queries;
    Panels<C.keys, kKeyTerms * F.head_size> keys;
    Panels<C.keys, kValueTerms * F.head_size> values;
  };

  Shared& shared;
  WideSoftmax<F, C.keys, C.channels, T> softmaxes[C.slabs];

  explicit WideProducts(Shared& shared) : shared(shared) {}

  // `lines(slab)` gives a thread's two.
  __forceinline__ void multiply_keys(auto lines, int first_key) {
    static_for<C.slabs>([&](int slab) { softmaxes[slab].p.staged = {}; });
    static_for<kSlices>([&](int slice) {
      Fragment queries[C.slabs][kQueryTerms];
      static_for<C.slabs>([&](int slab) {
        load_terms(queries[slab], shared.queries, 16 * slab, slice, C.first_query() + lane() % 16, lane() / 16);
      });
      static_for<C.keys / 16>([&](int keys) {
        Fragment two[kKeyTerms];
        load_terms(two, shared.keys, 16 * keys, slice, lane() / 16 * 8 + lane() % 8, lane() / 8 % 2);
        static_for<2 * C.slabs>(
            [&](int i) { add_half(softmaxes[i / 2].p.staged, 2 * keys + i % 2, queries[i / 2], two, i % 2); });
      });
    });
    static_for<C.slabs>([&](auto slab) __attribute__((always_inline)) {
      softmaxes[slab].p.stage(lines(slab), first_key);
      softmaxes[slab].cast();
    });
  }

  __forceinline__ void multiply_values() {
    static_for<C.keys / 16>([&](int keys) {
      static_for<C.channels / 16>([&](int slice) {
        Fragment two[kValueTerms];
        load_terms<true>(two, shared.values, 16 * keys, slice, lane() % 16, lane() / 16);
        static_for<2 * C.slabs>([&](int i) {
          add_half(softmaxes[i / 2].out, 2 * slice + i % 2, softmaxes[i / 2].p.operand[keys], two, i % 2);
        });
      });
    });
  }

 private:
  static constexpr int kSlices = F.head_size / 16;

  template <bool kTransposes = false, int kTerms>
  static void load_terms(Fragment (&terms)[kTerms], auto& panels, int first_row, int slice, u32 row, u32 half) {
    static_for<kTerms>([&](int term) {
      terms[term] = load_matrices<kTransposes>(square(panels, first_row, term * kSlices + slice, row, half));
    });
  }

  // Adds 16 rows, times 8 columns that are one half of four matrices, to a quad of sums.
  template <int kTerms>
  static void add_half(auto& sums, int quad, const auto& rows, const Fragment (&matrices)[kTerms], int half) {
    Pair<u32> columns[kTerms];
    static_for<kTerms>([&](int term) { columns[term] = {matrices[term][2 * half], matrices[term][2 * half + 1]}; });
    Vector<float, 4> own;
    static_for<4>([&](int i) { own[i] = sums.values[4 * quad + i]; });
    add_terms<T, F.terms>(own, rows, columns);
    static_for<4>([&](int i) { sums.values[4 * quad + i] = own[i]; });
  }

  // Half a row of the 16 by 16 values at `first_row` and `slice`.
  static Anchor square(auto& panels, int first_row, int slice, u32 row, u32 half) {
    const Anchor first = panels.panels[0].piece(row, slice % 4 * 2 + half);
    return first + slice / 4 * sizeof(panels.panels[0]) + first_row * kPanelBytes;
  }
};

// Ampere has tensor cores for int8 but none for FP8, so probabilities and values meet as float16, which holds them.
template <Flash C, Features F>
struct EightBitProducts {
  static_assert(C.keys == kTileKeys && C.queries() == kTileQueries && C.slabs == 1);
  static constexpr bool kAlignsTiles = true;

  struct Shared {
    RoundedQueries<F.head_size> queries;
    RoundedKeys<F.head_size> keys;
    RoundedValues<C.channels> values;
  };

  Shared& shared;
  EightBitSoftmax<F, C.channels> softmaxes[1];

  explicit EightBitProducts(Shared& shared)
      : shared(shared), softmaxes{EightBitSoftmax<F, C.channels>(shared.queries)} {}

  __forceinline__ void multiply_keys(auto lines, int first_key) {
    auto& softmax = softmaxes[0];
    softmax.p.staged = {};
    static_for<F.head_size / 64>([&](int depth) {
      Fragment queries[2];
      static_for<2>([&](int half) {
        queries[half] =
            load_matrices(&shared.queries.codes.at(C.first_query() + lane() % 16, 4 * depth + 2 * half + lane() / 16));
      });
      static_for<C.keys / 8>([&](int quad) {
        const auto keys = load_matrices(four_pieces(shared.keys.codes, quad, depth));
        static_for<2>([&](int half) { add_product<int8>(softmax.p.staged, quad, queries[half], keys, half); });
      });
    });
    softmax.stage(lines(0), first_key, shared.keys.scale);
    softmax.p.cast();
  }

  __forceinline__ void multiply_values() {
    auto& softmax = softmaxes[0];
    softmax.tile_out = {};
    static_for<C.keys / 64>([&](int depth) {
      Fragment weights[4];
      static_for<16>([&](int i) {
        const int slice = 4 * depth + i / 4;
        weights[i / 4][i % 4] = placed(softmax.p.operand[slice / 2][slice % 2 * 2 + i % 2], i % 4 / 2);
      });
      static_for<C.channels / 8 + 1>([&](int quad) {
        const auto codes = load_matrices(four_pieces(shared.values.codes, quad, depth));
        static_for<4>([&](int i) {
          add_product<float16>(softmax.tile_out, quad, weights[i], {placed(codes[i], 0), placed(codes[i], 1)}, 0);
        });
      });
    });
    softmax.template add_tile<16>(shared.values.scale);
  }

 private:
  // 64 codes of each of eight rows.
  static Anchor four_pieces(const auto& codes, int quad, int depth) {
    return Anchor(&codes.pieces[0][0][0] + lane()) + quad * sizeof(codes.pieces[0]) +
           4 * depth * sizeof(codes.pieces[0][0]);
  }

  // Two E4M3 codes as float16s, times 2^-8. Extending the sign lets one shift place it and the magnitude.
  static u32 placed(u32 codes, int half) {
    return permute_bytes(codes, 0, half == 0 ? 0x9180 : 0xb3a2) << 7 & 0xbf80bf80;
  }
};

}  // namespace jbs::attention
