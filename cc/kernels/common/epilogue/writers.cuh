// A *writer* puts one of an epilogue's results in global memory.
#pragma once

#include "common/epilogue/subtile.cuh"

namespace jbs::matmul {

// `Writer` is the base of all writers, with empty defaults for their hooks. Each also defines
// `put(subtile, place, first, second)`, which takes a thread's results at the place's row and at the next row. The
// whole warpgroup calls each of these together.
struct Writer {
  static constexpr bool kChecksEdges = true;
  static constexpr int kSharedBytes = 0;

  u8* shared;

  void begin(const auto&) {}       // called before each subtile
  void flush(const auto&, int) {}  // called after each chunk
  void drain() {}                  // called before the CTA exits
};

// Waits for all threads of a *team*: `warpgroups` warpgroups that write together. Each size of team has barriers of its
// own, since two writers may be waiting at once, and one barrier with two thread counts is an illegal instruction.
inline void sync_team(int team, int warpgroups) {
  sync_threads(kWriterBarriers + (8 - 8 / warpgroups) + team, warpgroups * kWarpgroupThreads);
}

// A `DirectWriter` stores straight from registers. That is the shortest path, and it suits any layout.
template <Tiling C, class Output>
struct DirectWriter : Writer {
  Output output;

  void put(const Subtile<C>& subtile, Place place, auto first, auto second) const {
    output.store(subtile.site(place), first);
    ++place.m;
    output.store(subtile.site(place), second);
  }
};

// A `TransposingWriter` serves an array whose last axis runs along M and has an even size. It stores a thread's two
// rows in one access.
template <Tiling C, class T, class View>
struct TransposingWriter : Writer {
  T* data;
  View view;

  void put(const Subtile<C>& subtile, Place place, auto first, auto second) const {
    const Site site = subtile.site(place);
    static_for<View::elements(2)>([&](int i) {
      if (View::holds(site, i)) {
        store_vector(data + view.offset(site, i), narrow<T>(Pair<Wide<T>>{first[i], second[i]}));
      }
    });
  }
};

// A `QuantizingWriter` writes a quantized result. A scale block lies across warps, or even warpgroups, so the team that
// holds it transposes each chunk through shared memory. Every thread then quantizes runs of adjacent results.
template <Tiling C, class Output>
struct QuantizingWriter : Writer {
  static constexpr int kWarpgroupN = C.wg_n_tiles * kTileN;
  static constexpr int kTeamWarpgroups = ceil_div(Output::kBlock * Output::kSpan, kWarpgroupN);
  static_assert(C.warpgroups_n % kTeamWarpgroups == 0, "a block of the output must lie within one tile");

  static constexpr int kThreads = kTeamWarpgroups * kWarpgroupThreads;
  static constexpr int kRows = C.chunk_fragments * kFragmentM, kColumns = kTeamWarpgroups * kWarpgroupN / Output::kSpan;
  static constexpr int kRun = kRows * kColumns >= 8 * kThreads ? 8 : 4, kRuns = kRows * kColumns / kRun;
  // Adjacent lanes take 32 results, or a whole block, of one row before the next row. With the buffer's padding, that
  // has no bank conflicts.
  static constexpr int kRowLanes = larger(Output::kBlock, 32) / kRun;

  using Buffer = float[kRows][kColumns + 4];
  static constexpr int kSharedBytes = round_up(C.consumers() / kTeamWarpgroups * 2 * sizeof(Buffer), 1024);

  Output output;
  int buffer_index = 0;  // two buffers alternate, so one barrier for each chunk is enough

  void put(const Subtile<C>& subtile, Place place, auto first, auto second) const {
    const int row = place.slot * kFragmentM + place.m;
    const int n = subtile.wg_n % kTeamWarpgroups * kWarpgroupN + place.tile * kTileN + subtile.own_n(place.tile);
    store_vector(&buffer(subtile)[row][u32(n) / Output::kSpan], first);
    store_vector(&buffer(subtile)[row + 1][u32(n) / Output::kSpan], second);
  }

  void flush(const Subtile<C>& subtile, int chunk) {
    sync_team(team(subtile), kTeamWarpgroups);
    const int member = subtile.wg_n % kTeamWarpgroups;
    static_for<ceil_div(kRuns, kThreads)>([&](int pass) {
      const u32 run = pass * kThreads + member * kWarpgroupThreads + warpgroup_thread();
      if (kRuns % kThreads != 0 && run >= kRuns) return;
      const int row = run / kRowLanes % kRows, column = (run / kRowLanes / kRows * kRowLanes + run % kRowLanes) * kRun;
      const int n = subtile.first_n() - member * kWarpgroupN + column * Output::kSpan;
      output.store(subtile.site({.chunk = chunk, .slot = row / kFragmentM, .m = row % kFragmentM}, n),
                   load_vector<Vector<float, kRun>>(&buffer(subtile)[row][column]));
    });
    buffer_index ^= 1;
  }

  static int team(const Subtile<C>& subtile) {
    return subtile.wg_n / kTeamWarpgroups * C.warpgroups_k + subtile.partial_index / C.split_k;
  }
  Buffer& buffer(const Subtile<C>& subtile) const {
    return reinterpret_cast<Buffer*>(shared)[2 * team(subtile) + buffer_index];
  }
};

}  // namespace jbs::matmul
