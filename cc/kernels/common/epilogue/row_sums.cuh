// One matmul's epilogue can sum a value along N, and a later one's can read the sums. An RMS norm between the two then
// needs no kernel (jax_blockscale/fusion/rms_norm.py). Every sum is in a fixed order.
//
// The array has a sum for each weight tile and row: [N / 64, M]. M is padded to whole n8 fragments, so that each
// warpgroup writes whole sectors, which L2 need not complete from memory.
#pragma once

#include "common/epilogue/readers.cuh"
#include "common/epilogue/writers.cuh"

namespace jbs::matmul {

constexpr int kMaxSummedRows = 64;

// A `SummingWriter` adds up each warp's 16 columns by shuffles, and then the four warps' through shared memory.
template <Tiling C>
struct SummingWriter : Writer {
  using Buffer = float[C.chunk_fragments][C.wg_n_tiles][kFragmentM][4];
  static constexpr int kSharedBytes = round_up(C.consumers() * 2 * sizeof(Buffer), 1024);

  float* sums;
  int buffer_index = 0;  // two buffers alternate, so one barrier for each chunk is enough

  void put(const Subtile<C>& subtile, Place place, Pair<float> first, Pair<float> second) const {
    const int room = subtile.site(place).room;
    static_for<2>([&](int row) {
      const Pair<float> own = row == 0 ? first : second;
      float sum = (room > 0 ? own[0] : 0) + (room > 1 ? own[1] : 0);
      static_for<3>([&](int level) { sum += __shfl_xor_sync(~0u, sum, 4 << level); });
      if (threadIdx.x % 32 < 4) buffer()[place.slot][place.tile][place.m + row][warpgroup_thread() / 32] = sum;
    });
  }

  void flush(const Subtile<C>& subtile, int chunk) {
    sync_team(threadIdx.x / kWarpgroupThreads, 1);
    const int row = warpgroup_thread() % kFragmentM, fragment = warpgroup_thread() / kFragmentM;
    const int slot = fragment / C.wg_n_tiles, tile = fragment % C.wg_n_tiles;
    const Site site = subtile.site({chunk, slot, tile, row}, subtile.first_n(tile));
    const Problem& problem = subtile.problem;
    const int rows = round_up(problem.m, kFragmentM);
    if (slot < C.chunk_fragments && subtile.owns(chunk, slot) && site.m < rows && site.n < problem.n) {
      const auto by_warp = load_vector<Vector<float, 4>>(buffer()[slot][tile][row]);
      sums[site.n / kTileN * rows + site.m] = (by_warp[0] + by_warp[1]) + (by_warp[2] + by_warp[3]);
    }
    buffer_index ^= 1;
  }

 private:
  Buffer& buffer() const {
    return reinterpret_cast<Buffer*>(shared)[threadIdx.x / kWarpgroupThreads * 2 + buffer_index];
  }
};

// A `SummingReader` gives each row's total. Before their first mainloop, the consumers' warps share out the rows.
template <Tiling C>
struct SummingReader : Reader {
  const float* sums;
  int tiles;
  bool has_added = false, has_waited = false;

  __forceinline__ void open(const Subtile<C>& subtile) {
    if (has_added) return;
    has_added = true;
    constexpr int kLanes = 32 / kFragmentM, kLoads = 16;  // the lanes of a row, and each one's loads in flight
    const int rows = round_up(subtile.problem.m, kFragmentM), lane = threadIdx.x % 32 / kFragmentM;
    // The whole warp takes each loop alike, or the mainloop would lose its uniform registers.
#pragma unroll 1
    for (int first_row = warp_index() * kFragmentM; first_row < rows; first_row += C.consumers() * 4 * kFragmentM) {
      const int row = first_row + threadIdx.x % kFragmentM;
      float total = 0;
#pragma unroll 1
      for (int first = 0; first < tiles; first += kLanes * kLoads) {
        float parts[kLoads];
        static_for<kLoads>([&](int i) {
          const int tile = first + kLanes * i + lane;
          parts[i] = tile < tiles ? sums[tile * rows + row] : 0;
        });
        static_for<kLoads>([&](int i) { total += parts[i]; });
      }
      static_for<2>([&](int level) { total += __shfl_xor_sync(~0u, total, kFragmentM << level); });
      if (lane == 0) totals()[row] = total;
    }
  }

  void begin() {
    if (!has_waited) sync_threads(kPrologueBarrier, C.consumers() * kWarpgroupThreads);
    has_waited = true;
  }

  Vector<float, 1> read(const Subtile<C>& subtile, Place place, u8*) const {
    return {totals()[min(subtile.site(place).m, subtile.problem.m - 1)]};
  }

 private:
  static float* totals() {
    __shared__ float by_row[kMaxSummedRows];
    return by_row;
  }
};

}  // namespace jbs::matmul
