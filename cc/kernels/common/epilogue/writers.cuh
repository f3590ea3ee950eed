// Writers put one of an epilogue's results in global memory.
#pragma once

#include "common/epilogue/subtile.cuh"

namespace jbs::matmul {

// The steps that a writer may take, besides `put(subtile, place, first, second)`, which hands it a thread's
// results at the place's token and at the next. The whole warpgroup takes each step.
struct Writer {
  static constexpr bool kChecksEdges = true;
  static constexpr int kSharedBytes = 0;

  u8* shared;

  void begin(const auto&) {}       // before a patch
  void flush(const auto&, int) {}  // after each chunk
  void drain() {}                  // before the block leaves
};

// Waits for one of the teams of `warpgroups` warpgroups. Each size of team has
// its own, since two writers may be waiting at once, and a barrier with two thread counts is an illegal instruction.
inline void sync_team(int team, int warpgroups) {
  sync_threads(kWriterBarriers + (8 - 8 / warpgroups) + team, warpgroups * kWarpgroupThreads);
}

// Straight from registers: the shortest path, and the one for any layout.
template <Tiling C, class Output>
struct DirectWriter : Writer {
  Output output;

  void put(const Subtile<C>& subtile, Place place, auto first, auto second) const {
    output.store(subtile.site(place), first);
    ++place.m;
    output.store(subtile.site(place), second);
  }
};

// For an array whose last axis is an even number of tokens, so that a thread's two are stored as one.
template <Tiling C, class T, class View>
struct TransposingWriter : Writer {
  T* data;
  View view;

  void put(const Subtile<C>& subtile, Place place, auto first, auto second) const {
    const Site site = subtile.site(place);
    static_for<View::elements(2)>([&](int i) {
      if (View::holds(site, i))
        store_vector(data + view.offset(site, i), narrow<T>(Pair<Wide<T>>{first[i], second[i]}));
    });
  }
};

// A block of a quantized output lies across warps, or even warpgroups. So the team that holds it turns each
// chunk round in shared memory, and every thread then quantizes runs of neighbouring results.
template <Tiling C, class Output>
struct QuantizingWriter : Writer {
  static constexpr int kWarpgroupN = C.wg_n_tiles * kTileN;
  static constexpr int kTeamWarpgroups = ceil_div(Output::kBlock * Output::kSpan, kWarpgroupN);
  static_assert(C.warpgroups_n % kTeamWarpgroups == 0, "a block of the output must lie within one tile");

  static constexpr int kThreads = kTeamWarpgroups * kWarpgroupThreads;
  static constexpr int kRows = C.chunk_fragments * kFragmentM, kColumns = kTeamWarpgroups * kWarpgroupN / Output::kSpan;
  static constexpr int kRun = kRows * kColumns >= 8 * kThreads ? 8 : 4, kRuns = kRows * kColumns / kRun;
  // Lanes take 32 results, or a whole block, of one row before the next. With the padding, that meets no bank twice.
  static constexpr int kRowLanes = larger(Output::kBlock, 32) / kRun;

  using Buffer = float[kRows][kColumns + 4];
  static constexpr int kSharedBytes = round_up(C.consumers() / kTeamWarpgroups * 2 * sizeof(Buffer), 1024);

  Output output;
  int buffer_index = 0;  // two buffers take turns, so one barrier a chunk is enough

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
