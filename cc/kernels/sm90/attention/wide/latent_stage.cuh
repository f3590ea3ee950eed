// A `LatentStage` holds a tile of a 4-bit latent cache in shared memory, as it is stored. A warp fills it by TMA, with
// one copy from each array for each stretch of keys that are adjacent in the cache.
//
// Such rows cannot be padded, so they all start in the same bank, and two MMA rows that are read together would
// conflict. So even MMA rows take the first half of the tile and odd ones the second, with padding between.
#pragma once

#include "common/ptx/tma.cuh"
#include "sm90/attention/wide/rows.cuh"

namespace jbs::attention {

template <class Keys, class Values>
class LatentStage;

template <int kKeyChannels, Packing P, class Scale>
class LatentStage<PlainReader<bfloat16, kKeyChannels, kKeyChannels>, PackedReader<P, Scale, P.length>> {
  using Keys = PlainReader<bfloat16, kKeyChannels, kKeyChannels>;
  using Values = PackedReader<P, Scale, P.length>;
  static constexpr int kHalfRows = kWideTile / 2;
  static_assert(P.element.bits == 4 && sizeof(Scale) == 1);

  template <class T, int kLength>
  struct alignas(16) Half {
    T rows[kHalfRows][kLength];
    u8 padding[sizeof(rows[0]) == 32 ? 16 : 64];  // the next half starts in the banks that a load from this one skips
  };

 public:
  static constexpr int kCopiedBytes = kWideTile * (P.row_bytes + P.row_blocks + kKeyChannels * sizeof(bfloat16));

  // Returns which of the tile's keys an MMA row has.
  static int key_at(u32 row) { return row % 2 * kHalfRows + row / 2; }

  // Starts the copies of one half of the tile. Each lane gives the row index of one key. TMA brings `kCopiedBytes`
  // for both halves, and any row scales come by cp.async.
  __forceinline__ void copy(int half, u32 index, const Keys& keys, const Values& values, sm90::Barrier& full) {
    const u32 lane = threadIdx.x % 32, before = __shfl_up_sync(~0u, index, 1);
    const bool starts_stretch = index != before + 1;  // the first lane is given its own index
    const u64 starts = __ballot_sync(~0u, starts_stretch) | 1ull << kHalfRows;
    const auto copy_stretch = [&](auto& to, const void* array) {
      constexpr int kRowBytes = sizeof(to.rows[0]);
      sm90::load_bytes<1>(to.rows[lane], static_cast<const u8*>(array) + u64(index) * kRowBytes,
                          __ffs(starts >> lane + 1) * kRowBytes, full, sm90::CachePolicy::choose(true));
    };
    if (starts_stretch) {
      copy_stretch(scales_[half], values.scales);
      copy_stretch(keys_[half], keys.data);
      copy_stretch(codes_[half], values.data);
    }
    if constexpr (Values::kHasRowScales) {
      copy_word_if(true, &row_scales_[half * kHalfRows + lane], values.tensor_scales + index);
    }
  }

  // A `Reader` has the addresses at which this thread's runs start, so that each load only adds a constant.
  template <class KeyFragment, class ValueFragment>
  struct Reader {
    SmemAddress keys, codes, scales, row_scale;

    explicit Reader(const LatentStage& stage, u32 row = fragment_row())
        : keys(&stage.keys_[row % 2].rows[row / 2][KeyFragment::column(0)]),
          codes(&stage.codes_[row % 2].rows[row / 2][ValueFragment::column(0) / 2]),
          scales(&stage.scales_[row % 2].rows[row / 2][ValueFragment::column(0) / P.block]),
          row_scale(&stage.row_scales_[key_at(row)]) {}

    // Loads the fragments, and returns the row scales of this thread's two keys.
    __forceinline__ Pair<float> load(KeyFragment& key_fragment, ValueFragment& value_fragment) const {
      static_for<2 * KeyFragment::kRuns>([&](int i) {
        const int channel = key_at(i % 2 * 8) * kKeyChannels + KeyFragment::column(i / 2, 0);
        key_fragment.runs[i % 2][i / 2] = load_shared<16>(keys + channel * sizeof(bfloat16));
      });
      static_for<2 * ValueFragment::kRuns>([&](int i) {
        const int channel = key_at(i % 2 * 8) * P.length + ValueFragment::column(i / 2, 0);
        value_fragment.runs[i % 2][i / 2] = {load_shared<16>(codes + channel / 2),
                                             load_shared<ValueFragment::kRun / P.block>(scales + channel / P.block)[0]};
      });
      if constexpr (!Values::kHasRowScales) return {1, 1};
      return {from_bits(load_shared<4>(row_scale)[0]),
              from_bits(load_shared<4>(row_scale + key_at(8) * sizeof(float))[0])};
    }
  };

 private:
  alignas(128) Half<u8, P.row_bytes> codes_[2];
  Half<bfloat16, kKeyChannels> keys_[2];
  Half<u8, P.row_blocks> scales_[2];
  float row_scales_[kWideTile];
};

}  // namespace jbs::attention
