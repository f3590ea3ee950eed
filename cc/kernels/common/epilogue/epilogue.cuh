// The epilogue: scales a warpgroup's sums, adds the bias, and passes them through the generated functor,
// with its operands from the readers, to the writers.
#pragma once

#include "common/epilogue/readers.cuh"
#include "common/epilogue/scale_and_bias.cuh"
#include "common/epilogue/writers.cuh"

namespace jbs::matmul {

template <Tiling C, class Mainloop, class Bias, class Functor, class Readers, class Writers>
struct Epilogue;

template <Tiling C, class Mainloop, class Bias, class Functor, class... Readers, class... Writers>
struct Epilogue<C, Mainloop, Bias, Functor, Tuple<Readers...>, Tuple<Writers...>> {
  static_assert(C.owned_quads() % C.chunk_quads == 0 && C.chunks() % C.stage_chunks == 0);

  static constexpr int kStagedBytes = (0 + ... + Readers::kStagedBytes);
  static constexpr int kSharedBytes = (0 + ... + Writers::kSharedBytes);

  const float* row_scales;
  const Bias* bias;
  Tuple<Readers...> readers;
  Tuple<Writers...> writers;
  ScaleAndBias<Mainloop, Bias> scalings[C.group_tiles];

  void prefetch() {
    readers.for_each([](const auto& reader) { reader.prefetch(); });
  }

  // The producer's part: stages of operands, after those of the mainloop.
  void load(auto& ring, const Work& work) {
    if constexpr (kStagedBytes > 0) {
#pragma unroll 1
      for (int chunk = 0; chunk < C.chunks(); chunk += C.stage_chunks) {
        ring.produce(kStagedBytes, [&](auto& stage, auto& barrier) {
          static_assert((0 + ... + kRoom<Readers>) <= sizeof(stage));
          u8* to = reinterpret_cast<u8*>(&stage);
          readers.for_each([&]<class R>(const R& reader) { reader.stage(to, barrier, work, chunk), to += kRoom<R>; });
        });
      }
    }
  }

  void attach(u8* shared) {
    writers.for_each([&](auto& writer) { writer.shared = shared, shared += writer.kSharedBytes; });
  }

  // Before the mainloop, which then hides these loads.
  __forceinline__ void open(const Patch<C>& patch) {
    static_for<C.group_tiles>([&](int tile) { scalings[tile] = scaling_at(patch, patch.top_site(tile).channel); });
    readers.for_each([&](auto& reader) { reader.open(patch); });
  }

  __forceinline__ void finish(auto& ring, Patch<C> patch, const Totals<C>& totals) {
    constexpr bool kChecksEdges = (Readers::kChecksEdges || ...) || (Writers::kChecksEdges || ...);
    if (kChecksEdges && patch.touches_edge()) {
      patch.is_inner = false, finish_chunks<1>(ring, patch, totals);
    } else {
      patch.is_inner = true, finish_chunks<C.unrolls_chunks ? C.chunks() : 1>(ring, patch, totals);
    }
  }

  void drain() {
    writers.for_each([](auto& writer) { writer.drain(); });
  }

 protected:
  ScaleAndBias<Mainloop, Bias> scaling_at(const Patch<C>& patch, int even_channel) const {
    const Problem& problem = patch.problem;
    const u64 matrix = patch.work.matrix;
    return {row_scales + matrix * problem.channel_tiles() * kTileChannels, bias + matrix * problem.channels,
            even_channel, problem.channels};
  }

 private:
  // A thread's values in a chunk, by slot, tile and token.
  template <class T>
  using Chunk = T[C.chunk_quads][C.group_tiles][2];

  __forceinline__ static void for_each_quad(int chunk, auto visit) {
    static_for<C.chunk_quads * C.group_tiles>(
        [&](auto i) { visit(Place{chunk, i / C.group_tiles, i % C.group_tiles, first_token()}); });
  }

  // As a loop, a long functor is compiled for one chunk only. Unrolled, a short one saves the gaps between chunks.
  template <int kUnroll>
  __forceinline__ void finish_chunks(auto& ring, const Patch<C>& patch, const Totals<C>& totals) {
    writers.for_each([&](auto& writer) { writer.begin(patch); });
    u8* staged = nullptr;
#pragma unroll kUnroll
    for (int chunk = 0; chunk < C.chunks(); ++chunk) {
      Chunk<Pair<float>> products;
      pick_products(totals, chunk, products);
      if constexpr (kStagedBytes > 0) {
        if (chunk % C.stage_chunks == 0) staged = (u8*)&ring.acquire();
      }
      if (!patch.skips(chunk)) finish_chunk(patch, chunk, products, staged);
      // Not before the operands are used: an arrival can overtake loads that are queued behind stores.
      if constexpr (kStagedBytes > 0) {
        if ((chunk + 1) % C.stage_chunks == 0) ring.release_current();
      }
    }
  }

  __forceinline__ void finish_chunk(const Patch<C>& patch, int chunk, const Chunk<Pair<float>>& products, u8* staged) {
    // All reads come before any write: the compiler cannot tell that they never overlap.
    Chunk<decltype(read(patch, {}, staged))> operands;
    for_each_quad(chunk, [&](Place place) {
      operands[place.slot][place.tile][0] = read(patch, place, staged);
      ++place.token;
      operands[place.slot][place.tile][1] = read(patch, place, staged);
    });
    for_each_quad(chunk, [&](Place place) {
      const auto apply = [&](int token) {
        return operands[place.slot][place.tile][token].apply(
            [&](const auto&... values) { return Functor::apply(products[place.slot][place.tile][token], values...); });
      };
      auto first = apply(0), second = apply(1);
      if (patch.work.is_void) first = {}, second = {};
      static_for<sizeof...(Writers)>([&](auto i) { writers[i].put(patch, place, first[i], second[i]); });
    });
    writers.for_each([&](auto& writer) { writer.flush(patch, chunk); });
  }

  // Registers cannot be indexed, so each chunk has a branch of its own. The empty asm keeps it a branch:
  // selecting among all chunks would cost an instruction a value for each of them.
  __forceinline__ void pick_products(const Totals<C>& totals, int chunk, Chunk<Pair<float>>& products) const {
    static_for<C.chunks()>([&](auto candidate) {
      if (candidate == 0 ? chunk > 0 : chunk != candidate) return;
      if constexpr (C.chunks() > 1) asm volatile("");
      for_each_quad(candidate, [&](Place place) {
        const float4 sums = totals.quads[candidate * C.chunk_quads + place.slot][place.tile];
        products[place.slot][place.tile][0] = scalings[place.tile](sums.x, sums.y);
        products[place.slot][place.tile][1] = scalings[place.tile](sums.z, sums.w);
      });
    });
  }

  __forceinline__ auto read(const Patch<C>& patch, Place place, u8* staged) const {
    const auto next = [&]<class R>(const R& reader) {
      staged += kRoom<R>;
      return reader.read(patch, place, staged - kRoom<R>);
    };
    // Braces, for their order of evaluation.
    return readers.apply([&](const auto&... reader) { return Tuple{next(reader)...}; });
  }
};

}  // namespace jbs::matmul
