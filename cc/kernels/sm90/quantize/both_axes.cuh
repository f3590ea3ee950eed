// This kernel quantizes a cotangent for both of its matmuls, and reads it only once. Each result has E4M3 codes under a
// float32 scale for each 128 of its K, with the bytes that float_scales.cuh would write:
// - The dgrad takes it as activations, whose K is the channels.
// - The wgrad takes it as a weight, whose K is the tokens.
//
// An `OperandShape` and its spans describe the latter (row_pairs.cuh), so its rows are the channels. A CTA takes one
// span of 128 channels, a warp takes 16 of those tokens, and a lane four of those channels.
#pragma once

#include "sm90/quantize/row_pairs.cuh"

namespace jbs::sm90 {

template <OperandPartition P, class T>
class QuantizeBothAxes {
  static constexpr int kTokens = 16, kChannels = 4, kWarps = kGroupK / kTokens;
  static_assert(sizeof(T) == 2 && 2 * P.pairs == kGroupK && P.pairs * P.runs == 32 * kWarps);

  using Quartet = Vector<T, kChannels>;

  // A `Scale` is a `BlockScale` that one access moves.
  struct alignas(16) Scale {
    ReciprocalDivisor divide;
    float stored;
    u32 kept_bits;  // all of a code's, or none if the scale is not finite
  };

  // `Scales` holds the scale of each of the CTA's channels, and of each of its tokens.
  struct Scales {
    Words<Scale> channels[kGroupK], tokens[kGroupK];
  };

 public:
  // `channel_scales` is [spans, channels], `codes` is [tokens, channels padded to whole groups], and `token_scales` is
  // [groups of channels, tokens]. Nothing is written for a token that is in no span.
  __forceinline__ static void run(const T* x, const int32* spans, u8* tiles, float* channel_scales, u8* codes,
                                  float* token_scales, const OperandShape& shape) {
    const u32 group = blockIdx.x % shape.row_blocks, span_index = blockIdx.x / shape.row_blocks;
    const Span span = reinterpret_cast<const Span*>(spans)[span_index];
    if (span.first >= span.end) return;
    const int channel = group * kGroupK + first_channel(), token = span.first + first_token();

    // Load, with zeros outside the span and the matrix.
    Quartet values[kTokens];
    const T* from = x + u64(token) * shape.rows + channel;
    static_for<kTokens>([&](int i) {
      const int room = i < span.end - token ? shape.rows - channel : 0;
      values[i] = load_first<kChannels, P.is_aligned>(from + u64(u32(shape.rows)) * i, room);
    });

    // Each thread chooses one scale, and shares it with the others.
    __shared__ Scales scales;
    const bool has_channel = threadIdx.x < kGroupK;
    const int own = threadIdx.x % kGroupK;
    const Scale scale = own_scale(values);
    store_vector(has_channel ? &scales.channels[own] : &scales.tokens[own], scale);
    if (const int index = group * kGroupK + own; has_channel && index < shape.rows) {
      channel_scales[u64(span.to / kGroupK) * shape.rows + index] = scale.stored;
    } else if (!has_channel && own < span.end - span.first) {
      token_scales[u64(group) * shape.length + span.first + own] = scale.stored;
    }
    __syncthreads();

    // Encode and store each token. A warp writes a whole cache line.
    const u32 width = shape.row_blocks * kGroupK;
    u8* to = codes + u64(token) * width + channel;
    static_for<kTokens>([&](int i) {
      const auto encoded = encode_by(scales.tokens[first_token() + i], values[i]);
      if (i < span.end - token) store_vector(to + u64(width) * i, encoded);
    });

    // Encode and store each channel. In a tile, the codes of every second channel are adjacent.
    if (channel >= shape.padded_rows) return;
    static_for<2>([&](int parity) {
      Pair<Vector<u32, kTokens / 4>> encoded;
      static_for<2>([&](int pair) {
        Vector<T, kTokens> run;
        static_for<kTokens>([&](int i) { run[i] = values[i][2 * pair + parity]; });
        encoded[pair] = encode_by(scales.channels[first_channel() + 2 * pair + parity], run);
      });
      store_vector(in_tiles(tiles, shape, 0, channel, span.to + first_token()) + parity * kOddRowBytes, encoded);
    });
  }

 private:
  // These two functions return the thread's place in its CTA's span and group.
  static u32 first_token() { return threadIdx.x / 32 * kTokens; }
  static u32 first_channel() { return threadIdx.x % 32 * kChannels; }

  // Returns a channel's scale in the first half of the CTA, and a token's in the second.
  __forceinline__ static Scale own_scale(const Quartet (&values)[kTokens]) {
    // Magnitudes order as their bits do, with NaN above infinity.
    __shared__ __align__(16) u16 of_channels[kWarps][kGroupK];
    __shared__ __align__(16) u32 of_tokens[kGroupK];
    Pair<u32> by_channel{};
    Vector<u32, kTokens> by_token;
    static_for<kTokens>([&](int i) {
      const auto words = __builtin_bit_cast(Pair<u32>, values[i]);
      static_for<2>([&](int pair) { by_channel[pair] = max_u16x2(by_channel[pair], words[pair] & kMagnitudes); });
      const u32 halves = max_u16x2(words[0] & kMagnitudes, words[1] & kMagnitudes);
      by_token[i] = __reduce_max_sync(~0u, max(halves, halves << 16));  // in the upper half
    });
    store_vector(&of_channels[threadIdx.x / 32][first_channel()], by_channel);
    if (first_channel() == 0) store_vector(&of_tokens[first_token()], by_token);
    __syncthreads();

    u32 bits = 0;
    if (threadIdx.x < kGroupK) {
      static_for<kWarps>([&](int warp) { bits = max(bits, u32(of_channels[warp][threadIdx.x])); });
    } else {
      bits = of_tokens[threadIdx.x - kGroupK] >> 16;
    }
    const float amax = widen(T{u16(bits)});
    const auto scale = choose_scale(float32{}, P.element, Rule::kNearest, amax, Quartet{}, 1.f);
    return {{scale.stored, amax, P.element.largest()}, scale.stored, scale.is_finite ? ~0u : 0};
  }

  // Returns the codes of some values that share a scale.
  template <int kCount>
  __forceinline__ static Vector<u32, kCount / 4> encode_by(const Words<Scale>& shared, const Vector<T, kCount>& run) {
    const auto scale = load_vector<Scale>(&shared);
    auto encoded = encode_run(P.element, scale, widen(run), ToNearest{});
    for (u32& codes : encoded.values) codes &= scale.kept_bits;
    return encoded;
  }
};

}  // namespace jbs::sm90
