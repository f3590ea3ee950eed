// A mainloop has a warp's two matmuls on `mma.sync`: Q times K transposed, and P times V. There is one for 16-bit
// operands and one for 8-bit operands.
//
// An M tile is 16 queries, and has a softmax of its own. A slice is 16 channels, and `n8` numbers the fragments of
// eight columns in an accumulator.
#pragma once

#include "common/attention/softmax.cuh"
#include "sm80/attention/square.cuh"

namespace jbs::attention {

// `FlashConfig` is the shape of a CTA. jax_blockscale/backends/cuda/sm80/attention/flash.py chooses it.
struct FlashConfig {
  int keys;      // the keys in a tile
  int channels;  // the result's channels in a work tile
  int warps;
  int m_tiles;  // each warp's M tiles

  constexpr int queries() const { return 16 * m_tiles * warps; }
  int first_query(int m_tile = 0) const { return 16 * (threadIdx.x / 32 * m_tiles + m_tile); }
};

// `Mainloop16Bit` multiplies operands of type T. `Loader` says how many terms each operand has.
template <FlashConfig C, Features F, class T, class Loader>
struct Mainloop16Bit {
  static constexpr bool kAlignsTiles = false;
  static constexpr int kQueryTerms = Loader::Queries::kTerms, kKeyTerms = Loader::Keys::kTerms,
                       kValueTerms = Loader::Values::kTerms;

  struct Shared {
    SmemTile<C.queries(), kQueryTerms * F.head_size> queries;
    SmemTile<C.keys, kKeyTerms * F.head_size> keys;
    SmemTile<C.keys, kValueTerms * F.value_size> values;
  };

  Shared& shared;
  Softmax16Bit<F, C.keys, C.channels, T> softmaxes[C.m_tiles];

  explicit Mainloop16Bit(Shared& shared) : shared(shared) {}

  // Computes the probabilities of the tile of keys in shared memory. `rows(m_tile)` gives this thread's two query rows.
  __forceinline__ void multiply_keys(auto rows, int first_key) {
    // Issue the MMAs. All M tiles share each load of keys.
    static_for<C.m_tiles>([&](int m_tile) { softmaxes[m_tile].p.scores = {}; });
    static_for<F.head_size / 16>([&](int slice) {
      Fragment queries[C.m_tiles][kQueryTerms];
      static_for<C.m_tiles>([&](int m_tile) {
        load_terms(queries[m_tile], shared.queries, 16 * m_tile, slice, C.first_query() + lane() % 16, lane() / 16);
      });
      static_for<C.keys / 16>([&](int keys) {
        Fragment two[kKeyTerms];
        load_terms(two, shared.keys, 16 * keys, slice, lane() / 16 * 8 + lane() % 8, lane() / 8 % 2);
        static_for<2 * C.m_tiles>(
            [&](int i) { add_half(softmaxes[i / 2].p.scores, 2 * keys + i % 2, queries[i / 2], two, i % 2); });
      });
    });

    // Update the softmax.
    static_for<C.m_tiles>([&](auto m_tile) __attribute__((always_inline)) {
      softmaxes[m_tile].p.exponentiate(rows(m_tile), first_key);
      softmaxes[m_tile].cast();
    });
  }

  __forceinline__ void multiply_values() {
    static_for<C.keys / 16>([&](int keys) {
      static_for<C.channels / 16>([&](int slice) {
        Fragment two[kValueTerms];
        load_terms<true>(two, shared.values, 16 * keys, slice, lane() % 16, lane() / 16);
        static_for<2 * C.m_tiles>([&](int i) {
          add_half(softmaxes[i / 2].out, 2 * slice + i % 2, softmaxes[i / 2].p.operand[keys], two, i % 2);
        });
      });
    });
  }

 private:
  template <bool kTransposes = false, int kTerms>
  static void load_terms(Fragment (&terms)[kTerms], auto& smem_tile, int first_row, int slice, u32 row, u32 half) {
    constexpr int kSlices = 4 * sizeof(smem_tile) / sizeof(smem_tile.atoms[0]) / kTerms;
    static_for<kTerms>([&](int term) {
      terms[term] = load_matrices<kTransposes>(square(smem_tile, first_row, term * kSlices + slice, row, half));
    });
  }

  // Adds 16 rows, times the 8 columns in one half of four matrices, to one n8 fragment of `accumulator`.
  template <int kTerms>
  static void add_half(auto& accumulator, int n8, const auto& rows, const Fragment (&matrices)[kTerms], int half) {
    Pair<u32> columns[kTerms];
    static_for<kTerms>([&](int term) { columns[term] = {matrices[term][2 * half], matrices[term][2 * half + 1]}; });
    Vector<float, 4> own;
    static_for<4>([&](int i) { own[i] = accumulator.values[4 * n8 + i]; });
    add_terms<T, F.terms>(own, rows, columns);
    static_for<4>([&](int i) { accumulator.values[4 * n8 + i] = own[i]; });
  }
};

// `MainloopFp8` multiplies quantized tiles. Ampere has tensor cores for int8 but none for FP8, so the probabilities and
// values are widened to float16, which holds them exactly.
template <FlashConfig C, Features F>
struct MainloopFp8 {
  static_assert(C.keys == kTileKeys && C.queries() == kTileQueries && C.m_tiles == 1);
  static constexpr bool kAlignsTiles = true;

  struct Shared {
    QuantizedQueries<F.head_size> queries;
    QuantizedKeys<F.head_size> keys;
    QuantizedValues<C.channels> values;
  };

  Shared& shared;
  SoftmaxFp8<F, C.channels> softmaxes[1];

  explicit MainloopFp8(Shared& shared) : shared(shared), softmaxes{SoftmaxFp8<F, C.channels>(shared.queries)} {}

  __forceinline__ void multiply_keys(auto rows, int first_key) {
    auto& softmax = softmaxes[0];

    // Issue the int8 MMAs.
    softmax.p.scores = {};
    static_for<F.head_size / 64>([&](int k_step) {
      Fragment queries[2];
      static_for<2>([&](int half) {
        queries[half] =
            load_matrices(&shared.queries.codes.at(C.first_query() + lane() % 16, 4 * k_step + 2 * half + lane() / 16));
      });
      static_for<C.keys / 8>([&](int n8) {
        const auto keys = load_matrices(four_vectors(shared.keys.codes, n8, k_step));
        static_for<2>([&](int half) { add_mma<int8>(softmax.p.scores, n8, queries[half], keys, half); });
      });
    });

    // Turn the scores into E4M3 probabilities.
    softmax.exponentiate(rows(0), first_key, shared.keys.scale);
    softmax.p.cast();
  }

  __forceinline__ void multiply_values() {
    auto& softmax = softmaxes[0];

    // Widen the codes and issue the MMAs. The last n8 fragment meets the rows of ones, and sums the probabilities.
    softmax.tile_out = {};
    static_for<C.keys / 64>([&](int k_step) {
      Fragment weights[4];
      static_for<16>([&](int i) {
        const int slice = 4 * k_step + i / 4;
        weights[i / 4][i % 4] = placed(softmax.p.operand[slice / 2][slice % 2 * 2 + i % 2], i % 4 / 2);
      });
      static_for<C.channels / 8 + 1>([&](int n8) {
        const auto codes = load_matrices(four_vectors(shared.values.codes, n8, k_step));
        static_for<4>([&](int i) {
          add_mma<float16>(softmax.tile_out, n8, weights[i], {placed(codes[i], 0), placed(codes[i], 1)}, 0);
        });
      });
    });

    // Promote. Each of the two operands was widened to 2^-8 of its value.
    softmax.template add_tile<16>(shared.values.scale);
  }

 private:
  // Returns a lane's address for an ldmatrix of 64 codes from each of eight rows.
  static SmemAddress four_vectors(const auto& codes, int n8, int k_step) {
    return SmemAddress(&codes.vectors[0][0][0] + lane()) + n8 * sizeof(codes.vectors[0]) +
           4 * k_step * sizeof(codes.vectors[0][0]);
  }

  // Returns two E4M3 codes as float16, times 2^-8. Extending the sign lets one shift place both it and the magnitude.
  static u32 placed(u32 codes, int half) {
    return permute_bytes(codes, 0, half == 0 ? 0x9180 : 0xb3a2) << 7 & 0xbf80bf80;
  }
};

}  // namespace jbs::attention
