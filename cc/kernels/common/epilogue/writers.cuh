// Writers put one of an epilogue's results in global memory.
#pragma once

#include "common/epilogue/subtile.cuh"

namespace jbs::matmul {

// The steps that a writer may take, besides `put(patch, place, first, second)`, which hands it a thread's
// results at the place's token and at the next. The whole warpgroup takes each step.
struct Writer {
  static constexpr bool kChecksEdges = true;
  static constexpr int kSharedBytes = 0;

  u8* shared;

  void begin(const auto&) {}       // before a patch
  void flush(const auto&, int) {}  // after each chunk
  void drain() {}                  // before the block leaves
};

// Waits for one of the teams of `groups` warpgroups. Barriers 1 to 4 are the reduction's. Each size of team has
// its own, since two writers may be waiting at once, and a barrier with two thread counts is an illegal instruction.
inline void sync_team(int team, int groups) { sync_threads(5 + (8 - 8 / groups) + team, groups * kWarpgroupThreads); }

// Straight from registers: the shortest path, and the one for any layout.
template <Tiling C, class Output>
struct DirectWriter : Writer {
  Output output;

  void put(const Patch<C>& patch, Place place, auto first, auto second) const {
    output.store(patch.site(place), first);
    ++place.token;
    output.store(patch.site(place), second);
  }
};

// For an array whose last axis is an even number of tokens, so that a thread's two are stored as one.
template <Tiling C, class T, class View>
struct TransposingWriter : Writer {
  T* data;
  View view;

  void put(const Patch<C>& patch, Place place, auto first, auto second) const {
    const Site site = patch.site(place);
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
  static constexpr int kGroupChannels = C.group_tiles * kTileChannels;
  static constexpr int kTeamGroups = ceil_div(Output::kBlock * Output::kSpan, kGroupChannels);
  static_assert(C.channel_groups % kTeamGroups == 0, "a block of the output must lie within one tile");

  static constexpr int kThreads = kTeamGroups * kWarpgroupThreads;
  static constexpr int kRows = C.chunk_quads * kQuadTokens, kColumns = kTeamGroups * kGroupChannels / Output::kSpan;
  static constexpr int kRun = kRows * kColumns >= 8 * kThreads ? 8 : 4, kRuns = kRows * kColumns / kRun;
  // Lanes take 32 results, or a whole block, of one row before the next. With the padding, that meets no bank twice.
  static constexpr int kRowLanes = larger(Output::kBlock, 32) / kRun;

  using Buffer = float[kRows][kColumns + 4];
  static constexpr int kSharedBytes = round_up(C.consumers() / kTeamGroups * 2 * sizeof(Buffer), 1024);

  Output output;
  int turn = 0;  // two buffers take turns, so one barrier a chunk is enough

  void put(const Patch<C>& patch, Place place, auto first, auto second) const {
    const int row = place.slot * kQuadTokens + place.token;
    const int channel =
        patch.channel_group % kTeamGroups * kGroupChannels + place.tile * kTileChannels + patch.own_channel(place.tile);
    store_vector(&buffer(patch)[row][u32(channel) / Output::kSpan], first);
    store_vector(&buffer(patch)[row + 1][u32(channel) / Output::kSpan], second);
  }

  void flush(const Patch<C>& patch, int chunk) {
    sync_team(team(patch), kTeamGroups);
    const int member = patch.channel_group % kTeamGroups;
    static_for<ceil_div(kRuns, kThreads)>([&](int pass) {
      const u32 run = pass * kThreads + member * kWarpgroupThreads + warpgroup_thread();
      if (kRuns % kThreads != 0 && run >= kRuns) return;
      const int row = run / kRowLanes % kRows, column = (run / kRowLanes / kRows * kRowLanes + run % kRowLanes) * kRun;
      const int channel = patch.first_channel() - member * kGroupChannels + column * Output::kSpan;
      output.store(patch.site({.chunk = chunk, .slot = row / kQuadTokens, .token = row % kQuadTokens}, channel),
                   load_vector<Vector<float, kRun>>(&buffer(patch)[row][column]));
    });
    turn ^= 1;
  }

  static int team(const Patch<C>& patch) {
    return patch.channel_group / kTeamGroups * C.k_groups + patch.part / C.split_k;
  }
  Buffer& buffer(const Patch<C>& patch) const { return reinterpret_cast<Buffer*>(shared)[2 * team(patch) + turn]; }
};

}  // namespace jbs::matmul
