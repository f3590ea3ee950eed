// A mainloop has attention's two matmuls on MFMA, and the loads that feed them. There is one for 16-bit operands and
// one for 8-bit operands.
//
// Both matmuls are transposed, keys by queries and then channels by queries, so that all of a lane's accumulators
// belong to one query. A tile has as many keys as make 128 bytes of probabilities, which four lanes hold as two 16-byte
// vectors each.
#pragma once

#include "common/attention/problem.cuh"
#include "gfx950/attention/qkv_reader.cuh"
#include "gfx950/lds.cuh"

namespace jbs::gfx950 {

using attention::Features;
using attention::Sequence;
using attention::Span;
using Mma = Mfma<16>;

constexpr int kTileBytes = 128;

// A `KeyTile` names the keys that a workgroup has in LDS.
struct KeyTile {
  const Sequence& sequence;
  int kv_head, first_key;
  Span span;  // the keys that may be read: slots outside it may hold anything
};

template <Features F, int kElementBytes, int kKeyTerms = 1, int kValueTerms = 1>
struct KeysAndValues {
  LdsTile<kTileBytes / kElementBytes, F.head_size * kElementBytes> keys[kKeyTerms];
  LdsTile<F.head_size, kTileBytes> values[kValueTerms];  // transposed: a row is a channel
};

// `Mainloop16Bit` multiplies operands of type T. An operand that T does not hold is split into bfloat16 terms, and then
// so are the probabilities.
template <Features F, class T, class Queries, class Keys, class Values>
struct Mainloop16Bit {
  static constexpr int kElementBytes = 2, kKeys = kTileBytes / kElementBytes, kVectors = F.head_size / 8;
  static constexpr int kTerms = F.terms, kQueryTerms = smaller(kTerms, Queries::kTerms),
                       kKeyTerms = smaller(kTerms, Keys::kTerms), kValueTerms = smaller(kTerms, Values::kTerms);
  static constexpr u32 kOnes = kSame<T, bfloat16> ? 0x3f803f80 : 0x3c003c00;
  static constexpr float kMaxProbability = 1;
  using Lds = KeysAndValues<F, kElementBytes, kKeyTerms, kValueTerms>;

  Queries queries;
  Keys keys;
  Values values;

  struct Query {
    Dwordx4 vectors[kVectors / Mma::kGroups][kQueryTerms];
  };

  __forceinline__ Query query(u32 row) const {
    Query query;
    static_for<kVectors / Mma::kGroups>([&](int i) {
      const auto terms = load_terms<T, kQueryTerms>(queries, row, 8 * (Mma::kGroups * i + Mma::group()));
      static_for<kQueryTerms>([&](int term) { query.vectors[i][term] = __builtin_bit_cast(Dwordx4, terms[term]); });
    });
    return query;
  }

  // Decodes a tile into LDS. A thread takes eight channels of two keys, so that their transposed values pair up into
  // words.
  template <int kWaves>
  __forceinline__ void fill(Lds& lds, const auto& problem, const KeyTile& tile) const {
    for (u32 index = threadIdx.x; index < kKeys / 2 * kVectors; index += kWaves * kLanes) {
      const int first = index / kVectors * 2, channel = index % kVectors * 8;
      Vector<Vector<T, 8>, kKeyTerms> key[2] = {};
      Vector<Vector<T, 8>, kValueTerms> value[2] = {};
      static_for<2>([&](int i) {
        if (!tile.span.has(tile.first_key + first + i)) return;
        const u32 row = problem.kv_row_index(problem.locate(tile.sequence, tile.first_key + first + i), tile.kv_head);
        key[i] = load_terms<T, kKeyTerms>(keys, row, channel);
        value[i] = load_terms<T, kValueTerms>(values, row, channel);
      });
      static_for<kKeyTerms>(
          [&](int term) { static_for<2>([&](int i) { lds.keys[term].write(first + i, 2 * channel, key[i][term]); }); });
      static_for<kValueTerms>([&](int term) {
        static_for<8>([&](int i) {
          lds.values[term].write(channel + i, 2 * first, Pair<T>{value[0][term][i], value[1][term][i]});
        });
      });
    }
  }

  // Returns the scores of 16 keys. This lane supplies the key in the tile's `row`.
  __forceinline__ Mma::Accumulators scores(const Lds& lds, const KeyTile&, const Query& query, int row) const {
    Mma::Accumulators accumulator{};
    for_each_term_pair<kTerms, kKeyTerms, kQueryTerms>([&](int key_term, int query_term) {
      static_for<kVectors / Mma::kGroups>([&](int i) {
        const Dwordx4 key = lds.keys[key_term].read_vector(row, Mma::kGroups * i + Mma::group());
        accumulator = multiply(key, query.vectors[i][query_term], accumulator);
      });
    });
    return accumulator;
  }

  // Returns one term of the probabilities, from logits that are relative to their tile's max.
  __forceinline__ static Vector<T, 4> probabilities(Mma::Accumulators logits, int term) {
    Vector<float, 4> powers;
    static_for<4>([&](int i) { powers[i] = fast_exp2(logits[i]); });
    if constexpr (kTerms == 1) return narrow<T>(powers);
    const auto pair = [&](int i) { return split_into_terms<kTerms>(powers[i], powers[i + 1])[term]; };
    return __builtin_bit_cast(Vector<T, 4>, Pair<u32>{pair(0), pair(2)});
  }

  __forceinline__ static Mma::Accumulators multiply_values(Codes values, Codes weights) {
    return multiply(values.hi, weights.hi, multiply(values.lo, weights.lo, Mma::Accumulators{}));
  }
  float value_scale(const KeyTile&) const { return 1; }

 private:
  __forceinline__ static Mma::Accumulators multiply(Dwordx4 a, Dwordx4 b, Mma::Accumulators accumulator) {
    return kSame<T, bfloat16> ? Mma::multiply_bfloat16(a, b, accumulator) : Mma::multiply_float16(a, b, accumulator);
  }
};

// `MainloopFp8` multiplies operands that XLA has quantized, as jax_blockscale/reference/attention/fp8.py defines.
template <Features F>
struct MainloopFp8 {
  static constexpr int kElementBytes = 1, kKeys = kTileBytes, kVectors = F.head_size / 16;
  static constexpr int kTerms = 1, kValueTerms = 1;
  static constexpr u32 kOnes = 0x38383838;
  static constexpr float kMaxProbability = 256, kMaxCode = 120;
  using Lds = KeysAndValues<F, kElementBytes>;

  const int8* queries;
  const float *query_scales, *query_shifts;
  const int8* keys;  // [batch, kv_heads, tiles, keys, channels]
  const float* key_scales;
  const u8* values;  // [batch, kv_heads, tiles, channels, keys]
  const float* value_scales;
  int tiles;

  struct Query {
    Dwordx4 vectors[kVectors / Mma::kGroups];
    float scale, shift;
  };

  __forceinline__ Query query(u64 row) const {
    Query query{.scale = query_scales[row], .shift = query_shifts[row]};
    static_for<kVectors / Mma::kGroups>([&](int i) {
      query.vectors[i] = load_vector<Dwordx4>(queries + row * F.head_size + 16 * (Mma::kGroups * i + Mma::group()));
    });
    return query;
  }

  template <int kWaves>
  __forceinline__ void fill(Lds& lds, const auto&, const KeyTile& tile) const {
    lds.keys[0].template fetch<kWaves>({keys, F.head_size}, {index(tile) * kKeys, kKeys});
    lds.values[0].template fetch<kWaves>({values, kKeys}, {index(tile) * F.head_size, F.head_size});
  }

  __forceinline__ Mma::Accumulators scores(const Lds& lds, const KeyTile& tile, const Query& query, int row) const {
    Registers<int, 4> accumulator{};
    static_for<kVectors / Mma::kGroups>([&](int i) {
      accumulator = Mma::multiply_int8(lds.keys[0].read_vector(row, Mma::kGroups * i + Mma::group()), query.vectors[i],
                                       accumulator);
    });
    return __builtin_convertvector(accumulator, Mma::Accumulators) * (query.scale * key_scales[index(tile)]) +
           query.shift;
  }

  // Returns the probabilities' E4M3 codes, which step by eighths of a binade. A NaN logit gives a code of zero, but
  // reaches the result by way of the tile's max.
  __forceinline__ static Vector<u8, 4> probabilities(Mma::Accumulators logits, int) {
    Vector<u8, 4> codes;
    static_for<4>([&](int i) { codes[i] = fmaxf(kMaxCode + floorf(8 * logits[i]), 0.f); });
    return codes;
  }

  __forceinline__ static Mma::Accumulators multiply_values(Codes values, Codes weights) {
    return Mma::multiply_e4m3(values, weights, Mma::Accumulators{});
  }
  float value_scale(const KeyTile& tile) const { return value_scales[index(tile)]; }

 private:
  u64 index(const KeyTile& tile) const {
    return (u64(tile.sequence.index) * F.kv_heads + tile.kv_head) * tiles + tile.first_key / kKeys;
  }
};

}  // namespace jbs::gfx950
