// These two kernels prepare the operands of FP8 attention, as jax_blockscale/reference/attention/fp8.py defines them.
// `find_means` averages a sample of the keys. `QuantizeQkv` quantizes the queries and the centred keys to int8 and the
// values to E4M3, into tiles that an MMA reads as they are. An amax is a largest magnitude.
//
// With PDL the two overlap: `QuantizeQkv` waits for `find_means` only where it needs a mean.
#pragma once

#include "common/attention/problem.cuh"
#include "common/attention/qkv_reader.cuh"

namespace jbs::attention {

constexpr int kTileKeys = 128, kTileQueries = 64, kSamples = 32;

// A `ByteMatrix` is made of 128-byte core matrices, each of 8 rows by 16 bytes of K. Those run along K first.
template <int kRows, int kRowBytes>
struct alignas(128) ByteMatrix {
  uint4 vectors[kRows / 8][kRowBytes / 16][8];

  uint4& at(int row, int vector) { return vectors[row / 8][vector][row % 8]; }
};

template <int kHeadSize>
struct QuantizedQueries {
  ByteMatrix<kTileQueries, kHeadSize> codes;
  Pair<float> scale_and_shift[kTileQueries];  // what turns a query's scores into logits, with the keys' scale
};

template <int kHeadSize>
struct QuantizedKeys {
  ByteMatrix<kTileKeys, kHeadSize> codes;
  float scale;
};

// `QuantizedValues` is a transposed tile of values. Its rows are channels, and then eight rows of ones, which sum the
// probabilities. Keys are in the order in which a thread holds their logits (`key_at`), and channels in an order that
// gives a thread eight neighbouring channels of the result (`row_of`).
template <int kChannels>
struct QuantizedValues {
  ByteMatrix<kChannels + 8, kTileKeys> codes;
  float scale;

  static constexpr int key_at(int place) { return place % 4 / 2 * 8 + place / 4 * 2 + place % 2; }
  static constexpr int row_of(int channel) { return channel / 32 * 32 + channel % 4 * 8 + channel % 32 / 4; }
};

// `QuantizedQkv` points to all the tiles. Each array is [sequences, heads, tiles], and the values have a last axis of
// `kChannelSplits`. Only the tiles that are in use are written.
template <int kHeadSize, int kChannels>
struct QuantizedQkv {
  static constexpr int kChannelSplits = kHeadSize / kChannels;

  QuantizedQueries<kHeadSize>* queries;
  QuantizedKeys<kHeadSize>* keys;
  QuantizedValues<kChannels>* values;
  int query_tiles, key_tiles;
};

// `Magnitudes` has what outliers.cuh needs to know of the operands. Its pointers are null if no key is masked. Each
// array's first axes are [sequences, heads].
struct Magnitudes {
  float* query_norms;
  Pair<float>* tile_amax;  // each tile's amax, for the centred keys and for the values
  float* value_amax;       // the amax of each value's first 64 channels
};

// Writes the mean of `kSamples` evenly spaced keys. A CTA takes one KV head of a sequence, with eight threads for each
// four channels.
template <Features F, class Bias, class Keys>
__forceinline__ void find_means(const Problem<F, Bias>& problem, const Keys& keys, float* means) {
  pdl_launch_dependents();
  const Sequence sequence = problem.sequence(blockIdx.x / F.kv_heads);
  const int column = threadIdx.x / 8 * 4;
  Vector<float, 4> mean{};
  static_for<kSamples / 8>([&](int pass) {
    const u32 key = u64(2 * (8 * pass + threadIdx.x % 8) + 1) * sequence.keys / (2 * kSamples);
    const u32 row = problem.kv_row_index(problem.locate(sequence, key), blockIdx.x % F.kv_heads);
    const auto values = Keys::template floats<4>(keys.template load<4>(row, column), keys.row_scale(row));
    static_for<4>([&](int i) { mean[i] += sequence.keys > 0 ? values[i] * (1.f / kSamples) : 0; });
  });
  static_for<4>([&](int i) { mean[i] = sum_of_lanes<8>(mean[i]); });
  if (threadIdx.x % 8 == 0) store_vector(means + u64(blockIdx.x) * F.head_size + column, mean);
}

// In `QuantizeQkv`, a CTA takes 128 tokens of one head of the values, the keys or the queries. Neighbouring CTAs take
// neighbouring heads, which lie together in memory.
template <Features F, class Bias, int kChannels>
struct QuantizeQkv {
  static constexpr int kThreads = 2 * F.head_size, kRowLanes = F.head_size / 16, kPassRows = kThreads / kRowLanes;
  static constexpr int kPasses = kTileKeys / kPassRows;

  const Problem<F, Bias>& problem;
  const float* means;
  QuantizedQkv<F.head_size, kChannels> to;
  Magnitudes magnitudes;

  __forceinline__ void run(const auto& queries, const auto& keys, const auto& values) const {
    const u32 key_blocks = problem.sizes.batch * to.key_tiles * F.kv_heads;
    pdl_launch_dependents();
    if (blockIdx.x < 2 * key_blocks) {
      const u32 index = blockIdx.x % key_blocks, head = index % F.kv_heads, tile = index / F.kv_heads % to.key_tiles;
      const Sequence sequence = problem.sequence(index / F.kv_heads / to.key_tiles);
      if (tile > 0 && tile * kTileKeys >= sequence.keys) return;
      if (blockIdx.x < key_blocks) {
        quantize_values(values, sequence, head, tile);
      } else {
        quantize_keys(keys, sequence, head, tile);
      }
    } else {
      const u32 index = blockIdx.x - 2 * key_blocks, tiles = ceil_div(to.query_tiles, kTileKeys / kTileQueries);
      quantize_queries(queries, problem.sequence(index / F.heads / tiles), index % F.heads, index / F.heads % tiles);
    }
  }

 private:
  using Run = Vector<float, 16>;
  static constexpr u32 kOnes = 0x38383838;  // four E4M3 codes of 1

  static int vector_index() { return threadIdx.x % kRowLanes; }
  static int token_of(int pass) { return pass * kPassRows + threadIdx.x / kRowLanes; }

  // Returns the scale that takes `amax` to `largest`, or NaN if `amax` is not finite.
  static float scale_for(float amax, float largest) {
    return max_or_nan(fmaf(amax, 0, amax * (1 / largest)), 0x1p-100f);
  }

  static uint4 as_int8(const Run& run, float inverse) {
    const auto rounded = [&](int i) { return to_bits(fmaf(run[i], inverse, 1.5f * kRounder)); };
    const auto two = [&](int i) { return __byte_perm(rounded(i), rounded(i + 1), 0x40); };
    const auto four = [&](int i) { return __byte_perm(two(i), two(i + 2), 0x5410); };
    return {four(0), four(4), four(8), four(12)};
  }

  Run mean_of(const Sequence& sequence, int kv_head) const {
    pdl_wait();
    return load_vector<Run>(means + (u64(sequence.index) * F.kv_heads + kv_head) * F.head_size + 16 * vector_index());
  }

  u32 kv_row_index(const Sequence& sequence, int head, int key) const {
    return problem.kv_row_index(problem.locate(sequence, Span{0, sequence.keys}.nearest(key)), head);
  }

  // Quantizes each query row with a scale of its own. The codes take the sign of the softmax scale, so that the largest
  // score is the largest logit.
  template <class Queries>
  __forceinline__ void quantize_queries(const Queries& queries, const Sequence& sequence, int head, int tile) const {
    typename Queries::template Run<16> loaded[kPasses];
    static_for<kPasses>([&](int pass) {
      const int query = min(tile * kTileKeys + token_of(pass), problem.sizes.queries - 1);
      loaded[pass] = queries.template load<16>(problem.query_row_index(sequence, query, head), 16 * vector_index());
    });
    const Run mean = mean_of(sequence, head / F.gqa_group());
    static_for<kPasses>([&](int pass) {
      const int query = tile * kTileKeys + token_of(pass);
      if (query >= sequence.queries) loaded[pass] = {};
      const Run run = Queries::template floats<16>(loaded[pass], 1);
      float shift = 0;
      static_for<16>([&](int i) { shift = fmaf(run[i], mean[i], shift); });
      shift = sum_of_lanes<kRowLanes>(shift) * problem.sizes.scale;
      const float scale = scale_for(max_of_lanes<kRowLanes>(largest_magnitude(run)), 127);
      if (magnitudes.query_norms) {
        float squares = 0;
        static_for<16>([&](int i) { squares = fmaf(run[i], run[i], squares); });
        squares = sum_of_lanes<kRowLanes>(squares);
        float* norms = magnitudes.query_norms + (u64(sequence.index) * F.heads + head) * problem.sizes.queries;
        if (vector_index() == 0 && query < problem.sizes.queries) norms[query] = sqrtf(squares);
      }
      if (query / kTileQueries >= to.query_tiles) return;

      auto& quantized = to.queries[(u64(sequence.index) * F.heads + head) * to.query_tiles + query / kTileQueries];
      quantized.codes.at(query % kTileQueries, vector_index()) =
          as_int8(run, fast_reciprocal(scale) * ((problem.sizes.scale > 0) - (problem.sizes.scale < 0)));
      if (vector_index() == 0) {
        quantized.scale_and_shift[query % kTileQueries] = {scale * fabsf(problem.sizes.scale), shift};
      }
    });
  }

  template <class Keys>
  __forceinline__ void quantize_keys(const Keys& keys, const Sequence& sequence, int head, int tile) const {
    typename Keys::template Run<16> loaded[kPasses];
    float row_scales[kPasses], amax = 0;
    static_for<kPasses>([&](int pass) {
      const u32 row = kv_row_index(sequence, head, tile * kTileKeys + token_of(pass));
      loaded[pass] = keys.template load<16>(row, 16 * vector_index());
      row_scales[pass] = keys.row_scale(row);
    });
    const Run mean = mean_of(sequence, head);
    Run centred[kPasses];
    static_for<kPasses>([&](int pass) {
      centred[pass] = Keys::template floats<16>(loaded[pass], row_scales[pass]);
      static_for<16>([&](int i) { centred[pass][i] -= mean[i]; });
      amax = max_or_nan(amax, largest_magnitude(centred[pass]));
    });
    amax = sequence.keys > 0 ? max_of_block<kThreads>(amax) : 0;
    const float scale = scale_for(amax, 127);

    const u64 index = (u64(sequence.index) * F.kv_heads + head) * to.key_tiles + tile;
    auto& quantized = to.keys[index];
    static_for<kPasses>([&](int pass) {
      quantized.codes.at(token_of(pass), vector_index()) = as_int8(centred[pass], fast_reciprocal(scale));
    });
    if (threadIdx.x == 0) quantized.scale = scale;
    if (threadIdx.x == 0 && magnitudes.tile_amax) magnitudes.tile_amax[index][0] = amax;
  }

  // Quantizes and transposes a tile of values. A thread takes four channels of 16 keys.
  template <class Values>
  __forceinline__ void quantize_values(const Values& values, const Sequence& sequence, int head, int tile) const {
    using Tile = QuantizedValues<kChannels>;
    const int channel = threadIdx.x % (F.head_size / 4) * 4, key_group = threadIdx.x / (F.head_size / 4);
    Vector<float, 4> by_key[16];
    float amax = 0;
    static_for<16>([&](int place) {
      const u32 row = kv_row_index(sequence, head, tile * kTileKeys + 16 * key_group + Tile::key_at(place));
      by_key[place] = Values::template floats<4>(values.template load<4>(row, channel), values.row_scale(row));
      amax = max_or_nan(amax, largest_magnitude(by_key[place]));
    });
    amax = max_of_block<kThreads>(amax);
    const float scale = scale_for(amax, widen(float8_e4m3fn{u8(0x7e - tile % 8)}));
    const float inverse = fast_reciprocal(scale);

    const u64 index = (u64(sequence.index) * F.kv_heads + head) * to.key_tiles + tile;
    Tile& quantized = to.values[index * to.kChannelSplits + channel / kChannels];
    static_for<4>([&](int i) {
      const auto two = [&](int n) -> u32 {
        return saturate_to_e4m3x2(by_key[n][i] * inverse, by_key[n + 1][i] * inverse);
      };
      const auto four = [&](int n) { return two(n) | two(n + 2) << 16; };
      quantized.codes.at(Tile::row_of(channel % kChannels + i), key_group) = {four(0), four(4), four(8), four(12)};
    });
    if (channel % kChannels < 32) {
      quantized.codes.at(kChannels + channel % 32 / 4, key_group) = {kOnes, kOnes, kOnes, kOnes};
    }
    if (channel % kChannels == 0 && key_group == 0) quantized.scale = scale;
    if (!magnitudes.value_amax) return;

    if (threadIdx.x == 0) magnitudes.tile_amax[index][1] = amax;
    float own = 0;  // each of 16 lanes keeps one key's amax
    static_for<16>([&](int place) {
      const float key_amax = max_of_lanes<16>(largest_magnitude(by_key[place]));
      if (threadIdx.x % 16 == Tile::key_at(place)) own = key_amax;
    });
    if (channel < 64) magnitudes.value_amax[index * kTileKeys + 16 * key_group + threadIdx.x % 16] = own;
  }
};

}  // namespace jbs::attention
