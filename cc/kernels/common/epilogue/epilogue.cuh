// The fused epilogue takes a warpgroup's accumulators to global memory. It scales them, adds the bias, and applies the
// generated `Functor`, whose other operands come from *readers* and whose results go to *writers*. It works through its
// subtile a chunk at a time (subtile.cuh).
//
// For each output tile, a consumer calls `open` before the mainloop and `finish` after it. It calls `attach` before its
// first tile and `drain` after its last. Operands that a reader *stages* pass through the mainloop's pipeline: the
// producer's `load` fills further stages with them, on which `finish` waits.
#pragma once

#include "common/epilogue/readers.cuh"
#include "common/epilogue/scale_and_bias.cuh"
#include "common/epilogue/writers.cuh"

namespace jbs::matmul {

template <Tiling C, class Mainloop, class Bias, class Functor, class Readers, class Writers>
struct Epilogue;

template <Tiling C, class Mainloop, class Bias, class Functor, class... Readers, class... Writers>
struct Epilogue<C, Mainloop, Bias, Functor, Tuple<Readers...>, Tuple<Writers...>> {
  static_assert(C.owned_fragments() % C.chunk_fragments == 0 && C.chunks() % C.stage_chunks == 0);

  static constexpr int kStagedBytes = (0 + ... + Readers::kStagedBytes);
  static constexpr int kSharedBytes = (0 + ... + Writers::kSharedBytes);

  const float* row_scales;
  const Bias* bias;
  Tuple<Readers...> readers;
  Tuple<Writers...> writers;
  ScaleAndBias<Mainloop, Bias> scalings[C.wg_n_tiles];

  void prefetch() {
    readers.for_each([](const auto& reader) { reader.prefetch(); });
  }

  // Fills the stages of staged operands, which follow those of the mainloop. The producer calls it.
  void load(auto& pipeline, const Problem& problem, const Work& work) {
    readers.for_each([&](auto& reader) { reader.produce(problem); });
    if constexpr (kStagedBytes > 0) {
#pragma unroll 1
      for (int chunk = 0; chunk < C.chunks(); chunk += C.stage_chunks) {
        pipeline.produce(kStagedBytes, [&](auto& stage, auto& barrier) {
          static_assert((0 + ... + kRoom<Readers>) <= sizeof(stage));
          u8* to = reinterpret_cast<u8*>(&stage);
          readers.for_each([&]<class R>(const R& reader) {
            reader.stage(to, barrier, work, chunk);
            to += kRoom<R>;
          });
        });
      }
    }
  }

  // Gives each writer its part of `kSharedBytes` of shared memory.
  void attach(u8* shared) {
    writers.for_each([&](auto& writer) {
      writer.shared = shared;
      shared += writer.kSharedBytes;
    });
  }

  // Loads the row scales, the bias and the held operands. The mainloop that follows hides the latency of these loads.
  __forceinline__ void open(const Subtile<C>& subtile) {
    static_for<C.wg_n_tiles>([&](int tile) { scalings[tile] = scaling_at(subtile, subtile.first_row_site(tile).n); });
    readers.for_each([&](auto& reader) { reader.open(subtile); });
  }

  __forceinline__ void finish(auto& pipeline, Subtile<C> subtile, const Reduced<C>& reduced) {
    constexpr bool kChecksEdges = (Readers::kChecksEdges || ...) || (Writers::kChecksEdges || ...);
    readers.for_each([](auto& reader) { reader.begin(); });
    // Each branch makes `is_inner` a constant, so inner tiles have no bounds checks.
    if (kChecksEdges && subtile.touches_edge()) {
      subtile.is_inner = false;
      finish_chunks<1>(pipeline, subtile, reduced);
    } else {
      subtile.is_inner = true;
      finish_chunks<C.unrolls_chunks ? C.chunks() : 1>(pipeline, subtile, reduced);
    }
  }

  void drain() {
    writers.for_each([](auto& writer) { writer.drain(); });
  }

 protected:
  ScaleAndBias<Mainloop, Bias> scaling_at(const Subtile<C>& subtile, int even_n) const {
    const Problem& problem = subtile.problem;
    const u64 matrix = subtile.work.matrix;
    return {row_scales + matrix * problem.n_tiles() * kTileN, bias + matrix * problem.n, even_n, problem.n};
  }

 private:
  // A `Chunk` is a thread's values in one chunk, indexed by slot, by weight tile, and by which of its two rows.
  template <class T>
  using Chunk = T[C.chunk_fragments][C.wg_n_tiles][2];

  __forceinline__ static void for_each_fragment(int chunk, auto visit) {
    static_for<C.chunk_fragments * C.wg_n_tiles>(
        [&](auto i) { visit(Place{chunk, i / C.wg_n_tiles, i % C.wg_n_tiles, fragment_column()}); });
  }

  // Finishes every chunk. As a loop, a long functor is compiled only once. Unrolled, a short functor saves the gaps
  // between chunks.
  template <int kUnroll>
  __forceinline__ void finish_chunks(auto& pipeline, const Subtile<C>& subtile, const Reduced<C>& reduced) {
    writers.for_each([&](auto& writer) { writer.begin(subtile); });
    u8* staged = nullptr;
#pragma unroll kUnroll
    for (int chunk = 0; chunk < C.chunks(); ++chunk) {
      Chunk<Pair<float>> scaled;
      pick_chunk(reduced, chunk, scaled);
      if constexpr (kStagedBytes > 0) {
        if (chunk % C.stage_chunks == 0) staged = (u8*)&pipeline.acquire();
      }
      if (!subtile.skips(chunk)) finish_chunk(subtile, chunk, scaled, staged);
      // The stage is released only after its operands have been used: an arrival can overtake loads that are queued
      // behind stores.
      if constexpr (kStagedBytes > 0) {
        if ((chunk + 1) % C.stage_chunks == 0) pipeline.release_current();
      }
    }
  }

  __forceinline__ void finish_chunk(const Subtile<C>& subtile, int chunk, const Chunk<Pair<float>>& scaled,
                                    u8* staged) {
    // Read every operand before any write, since the compiler cannot tell that they never overlap.
    Chunk<decltype(read(subtile, {}, staged))> operands;
    for_each_fragment(chunk, [&](Place place) {
      operands[place.slot][place.tile][0] = read(subtile, place, staged);
      ++place.m;
      operands[place.slot][place.tile][1] = read(subtile, place, staged);
    });

    // Apply the functor, and hand its results to the writers.
    for_each_fragment(chunk, [&](Place place) {
      const auto apply = [&](int row) {
        return operands[place.slot][place.tile][row].apply(
            [&](const auto&... values) { return Functor::apply(scaled[place.slot][place.tile][row], values...); });
      };
      auto first = apply(0), second = apply(1);
      if (subtile.work.is_void) {
        first = {};
        second = {};
      }
      static_for<sizeof...(Writers)>([&](auto i) { writers[i].put(subtile, place, first[i], second[i]); });
    });
    writers.for_each([&](auto& writer) { writer.flush(subtile, chunk); });
  }

  // Sets `scaled` to one chunk's accumulators, with the row scales and the bias applied. Registers cannot be indexed,
  // so each chunk has a branch of its own. The empty asm keeps it a branch: selecting among the chunks would cost an
  // instruction for each value of each chunk.
  __forceinline__ void pick_chunk(const Reduced<C>& reduced, int chunk, Chunk<Pair<float>>& scaled) const {
    static_for<C.chunks()>([&](auto candidate) {
      if (candidate == 0 ? chunk > 0 : chunk != candidate) return;
      if constexpr (C.chunks() > 1) asm volatile("");
      for_each_fragment(candidate, [&](Place place) {
        const float4 acc = reduced.fragments[candidate * C.chunk_fragments + place.slot][place.tile];
        scaled[place.slot][place.tile][0] = scalings[place.tile](acc.x, acc.y);
        scaled[place.slot][place.tile][1] = scalings[place.tile](acc.z, acc.w);
      });
    });
  }

  __forceinline__ auto read(const Subtile<C>& subtile, Place place, u8* staged) const {
    const auto next = [&]<class R>(const R& reader) {
      staged += kRoom<R>;
      return reader.read(subtile, place, staged - kRoom<R>);
    };
    // Braces evaluate their arguments in order, which `next` relies on.
    return readers.apply([&](const auto&... reader) { return Tuple{next(reader)...}; });
  }
};

}  // namespace jbs::matmul
