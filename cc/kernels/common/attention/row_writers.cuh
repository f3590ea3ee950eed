// These types copy new keys or values into a cache or a pool, and quantize them on the way.
//
// A row is one head of one token. `kLanes` neighbouring lanes share a row, and each has a run of neighbouring channels.
#pragma once

#include "common/attention/rotation.cuh"
#include "common/format/blocks.cuh"
#include "common/util/pitched.cuh"

namespace jbs {

// A `RunPlace` says where a thread's run belongs, and whether it is stored at all.
struct RunPlace {
  u64 row;
  int channel;
  bool is_stored;
};

// A `PlainWriter` stores rows of `kWidth` channels in an unquantized cache.
template <int kWidth_, class T>
struct PlainWriter {
  static constexpr int kWidth = kWidth_;
  T* data;

  // Stores a run. A finite value that is too large for T saturates to T's largest.
  template <int, int kRun>
  void store(RunPlace place, Vector<float, kRun> run) const {
    if constexpr (!kSame<T, float>) {
      constexpr u32 kLargestBits = kSame<T, float16> ? 0x477fe000 : 0x7f7f0000;
      static_for<kRun>([&](int i) {
        const u32 sign = to_bits(run[i]) & kSignBit, magnitude = to_bits(run[i]) ^ sign;
        if (kLargestBits < magnitude && magnitude < kInfinityBits) run[i] = from_bits(sign | kLargestBits);
      });
    }
    if (place.is_stored) store_vector(data + place.row * kWidth + place.channel, narrow<T>(run));
  }
};

// A `QuantizedWriter` stores rows with a scale for each `kBlock` channels, or for the whole row if `kBlock` is zero. In
// NVFP4 each row has a tensor scale too.
template <int kWidth_, Encoding E, int kBlock, class Scale, Rule kRule>
struct QuantizedWriter {
  static constexpr int kWidth = kWidth_, kBlockWidth = kBlock == 0 ? kWidth : kBlock;
  u8* data;
  StoredScale<Scale>* scales;
  float* tensor_scales;

  // Quantizes and stores a run. Lanes exchange their maxima, so the whole warp must call this, even lanes that store
  // nothing.
  template <int kLanes, int kRun>
  void store(RunPlace place, const Vector<float, kRun>& run) const {
    const float amax = max_of_lanes<kBlock == 0 ? kLanes : kBlock / kRun>(largest_magnitude(run));
    float tensor_scale = 1;
    if constexpr (kSame<Scale, float8_e4m3fn>) {
      const float head_amax = max_of_lanes<kLanes>(to_bits(amax) < kInfinityBits ? amax : 0);
      tensor_scale = float_scale(head_amax, E.largest() * widen(float8_e4m3fn{0x7e}));
      if (place.is_stored && place.channel == 0) tensor_scales[place.row] = tensor_scale;
    }
    if (!place.is_stored) return;
    const auto scale = choose_scale(Scale{}, E, kRule, amax, run, tensor_scale);
    const u64 element = place.row * kWidth + place.channel;
    store_codes<E.bits>(data + element / 8 * E.bits, encode_run(E, scale, run, ToNearest{}), scale.is_finite);
    if (place.channel % kBlockWidth == 0) scales[element / kBlockWidth] = scale.stored;
  }
};

// `NewRows` has new keys or values, and the writer that stores `kLength` of each row's channels, from `kFirst`. A
// token has `kHeads` rows of `kStride` channels. Where the writer's rows are wider, it is given zeros.
template <int kLanes, class T, int kHeads, int kFirst, int kLength, int kStride, class Writer, class Rotation>
struct NewRows {
  static constexpr int kRun = Writer::kWidth > 8 * kLanes ? 16 : 8;

  struct Run {
    Vector<T, kRun> values;
    decltype(Rotation{}.template load<kRun>(0, 0)) gains;
  };

  Pitched<T> tokens;
  Writer writer;
  Rotation rotation;
  int sequence_tokens;  // the new tokens of each sequence, which share their gains

  // Prefetches a row's gains, which would come from memory when the row itself is in L2.
  void prefetch(u32 row) const { rotation.prefetch(gains_of(row), channel()); }

  Run load(u32 row, bool exists) const {
    Run run{{}, rotation.template load<kRun>(exists ? gains_of(row) : 0, channel())};
    const T* from = tokens.row(row / kHeads) + row % kHeads * kStride + kFirst;
    if (exists && channel() < kLength) run.values = load_vector<Vector<T, kRun>>(from + channel());
    return run;
  }

  // Stores what `load` returned in a row of the cache. The whole warp must call this.
  void store(const Run& run, u64 row, bool is_stored) const {
    writer.template store<kLanes>({row, channel(), is_stored && channel() < Writer::kWidth},
                                  rotation.template apply<T>(widen(run.values), run.gains, channel()));
  }

  u32 gains_of(u32 row) const { return row / kHeads / sequence_tokens * kHeads + row % kHeads; }
  static int channel() { return threadIdx.x % kLanes * kRun; }
};

// Returns this thread's row, in a kernel whose threads have one each.
template <int kLanes, int kThreads>
inline u32 row_of_thread() {
  return blockIdx.x * (kThreads / kLanes) + threadIdx.x / kLanes;
}

// Stores any number of tokens, with a row for each thread. A token's target is the cache's row for its first head, or
// negative if it is not to be stored. `new_rows` has the keys' and the values' `NewRows`.
template <int kLanes, int kThreads>
__forceinline__ void store_tokens(const int32* targets, u32 tokens, u32 heads, u32 page_size, const auto&... new_rows) {
  const u32 row = row_of_thread<kLanes, kThreads>();
  const int target = row / heads < tokens ? targets[row / heads] : -1;
  const auto store = [&](const auto&... runs) {
    (new_rows.store(runs, target + row % heads * page_size, target >= 0), ...);
  };
  store(new_rows.load(row, target >= 0)...);  // so that the loads are in flight together
}

}  // namespace jbs
