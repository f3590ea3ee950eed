// These types move rows of wide heads into a tile in shared memory. Each warp of a warpgroup has a quarter of the rows.
#pragma once

#include "common/attention/smem_tile.cuh"
#include "common/ptx/mbarrier_cluster.cuh"

namespace jbs::attention {

constexpr int kWideTile = 64;  // the rows in a tile of queries, keys or values
constexpr int kWideWarpRows = kWideTile / 4;

inline int wide_warp_row() { return warpgroup_thread() / 32 * kWideWarpRows; }

// `WideRows` moves `kChannels` channels of a warp's rows into swizzle atoms. Each lane names one of those in `rows`.
// Quantized rows wait in registers until they are decoded, half of their channels at a time.
template <class Reader, int kChannels>
class WideRows {
  static constexpr int kHalf = kChannels / 2;

  struct HalfReader : Reader {
    int half;

    template <int kCount>
    auto load(Row row, u32 column) const {
      return Reader::template load<kCount>(row, half * kHalf + column);
    }
  };

 public:
  __forceinline__ WideRows(const Reader& reader, u32 rows) : halves_{{{reader, 0}, rows}, {{reader, 1}, rows}} {}

  __forceinline__ void store(ActivationTile<kWideTile>* atoms) const {
    auto* tiles = reinterpret_cast<SmemTile<kWideTile, kHalf>*>(atoms);
    static_for<2>([&](int half) { halves_[half].store(tiles[half], wide_warp_row()); });
    sm90::fence_async_proxy();
  }

 private:
  DecodedRows<HalfReader, kWideWarpRows, kHalf> halves_[2];
};

// Plain rows go straight to shared memory, by cp.async.
template <class T, int kLength, int kChannels>
class WideRows<PlainReader<T, kLength, kChannels>, kChannels> {
 public:
  __forceinline__ WideRows(const PlainReader<T, kLength, kChannels>& reader, u32 rows)
      : own_(reader.data + u64(rows) * kLength) {}

  // Starts the copies. Eight lanes take a row, one swizzle atom at a time.
  template <bool kAreReadOnce = false>
  __forceinline__ void store(ActivationTile<kWideTile>* atoms) const {
    const u32 vector = threadIdx.x % 8;
    static_for<kWideWarpRows / 4>([&](int pass) {
      const int row = 4 * pass + threadIdx.x % 32 / 8;
      const T* from = uniform(own_, row);
      const SmemAddress to = atoms[0].vector_at(wide_warp_row() + row, vector);
      static_for<kChannels / 64>([&](int atom) {
        const T* own = from + within_row<kLength, kChannels>(64 * atom + 8 * vector);
        kAreReadOnce ? copy_vector_once(to + atom * sizeof(atoms[0]), own)
                     : copy_vector_if(true, to + atom * sizeof(atoms[0]), own);
      });
    });
  }

 private:
  const T* own_;
};

}  // namespace jbs::attention
