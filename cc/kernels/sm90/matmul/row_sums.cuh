// One matmul's epilogue can sum a value along N, and a later one's can read the sums. An RMS norm between the two then
// needs no kernel (jax_blockscale/fusion/rms_norm.py). Every sum is in a fixed order.
//
// The array has a sum for each weight tile and row: [N / 64, M]. M is padded to whole n8 fragments, so that each
// warpgroup writes whole sectors, which L2 need not complete from memory.
#pragma once

#include "common/epilogue/readers.cuh"
#include "common/epilogue/writers.cuh"
#include "common/ptx/mbarrier_cluster.cuh"
#include "sm90/matmul/config.cuh"

namespace jbs::sm90 {

constexpr int kMaxSummedRows = 64;

// A `SummingWriter` adds up each warp's 16 columns by shuffles, and then the four warps' through shared memory.
template <Config C>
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

// A `SummingReader` gives each row's total. The producer's warp adds them up once it has started the loads of its first
// tile, so the consumers seldom wait.
template <Config C>
struct SummingReader : Reader {
  const float* sums;
  int tiles;
  bool is_done = false;

  __forceinline__ void produce(const Problem& problem) {
    if (is_done) return;
    is_done = true;
    pdl_wait();
    // A lane takes four rows of every eighth tile.
    using Rows = Vector<float, 4>;
    const int rows = round_up(problem.m, kFragmentM), lane = threadIdx.x % 32;
#pragma unroll 1
    for (int first_row = 0; first_row < rows; first_row += 16) {
      const int row = first_row + lane % 4 * 4;
      Rows total{};
#pragma unroll 1
      for (int first_tile = 0; first_tile < tiles; first_tile += 8 * kLoads) {
        Rows parts[kLoads] = {};
        static_for<kLoads>([&](int i) {
          const int tile = first_tile + 8 * i + lane / 4;
          if (tile < tiles && row < rows) parts[i] = load_vector<Rows>(sums + tile * rows + row);
        });
        static_for<4 * kLoads>([&](int i) { total[i % 4] += parts[i / 4][i % 4]; });
      }
      static_for<4 * 3>([&](int i) { total[i % 4] += __shfl_xor_sync(~0u, total[i % 4], 4 << i / 4); });
      if (lane < 4) store_vector(&totals()[row], total);
    }
    arrive_at(kRowSumsBarrier, kThreads);
  }

  void begin() {
    if (!is_done) sync_threads(kRowSumsBarrier, kThreads);
    is_done = true;
  }

  Vector<float, 1> read(const Subtile<C>& subtile, Place place, u8*) const {
    return {totals()[min(subtile.site(place).m, subtile.problem.m - 1)]};
  }

 private:
  static constexpr int kThreads = C.consumers() * kWarpgroupThreads + 32;
  static constexpr int kLoads = C.moves_registers ? 1 : 8;  // in flight, as far as the producer has registers

  static float* totals() {
    alignas(16) __shared__ float by_row[kMaxSummedRows];
    return by_row;
  }
};

}  // namespace jbs::sm90
