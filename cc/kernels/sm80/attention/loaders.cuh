// Loaders are the ways in which a CTA's warps fill the flash kernel's tiles in shared memory.
//
// A loader's `TileIterator` serves one work tile, and its constructor starts loading the queries. `start_keys` must be
// given the tiles of keys from the last to the first, and `start_values` the same tile as the latest `start_keys`.
// After `finish_keys` or `finish_values`, the tile lacks only a barrier.
#pragma once

#include "common/attention/scheduler.cuh"
#include "common/ptx/cp_async.cuh"
#include "sm80/attention/mainloop.cuh"

namespace jbs::attention {

// A `Transfer` moves a warp's `kRows` rows of a tile, of which each lane names one. In general the rows wait in
// registers, to be decoded or split into terms.
template <class Operand, int kRows, int kHeadSize, class Reader = typename Operand::Reader>
struct Transfer {
  GatheredRows<Operand, kRows, kHeadSize> gathered;

  __forceinline__ void start(const Reader& from, u32 rows, auto&) { gathered = {from, rows}; }
  __forceinline__ void store(auto& smem_tile) const { gathered.store(smem_tile, threadIdx.x / 32 * kRows); }
  __forceinline__ void finish(auto& smem_tile) const { store(smem_tile); }
};

// Rows that the MMA takes as they are go straight to shared memory, by cp.async.
template <class Operand, int kRows, int kHeadSize, class T, int kLength>
  requires(Operand::kIsDirect)
struct Transfer<Operand, kRows, kHeadSize, PlainReader<T, kLength, kHeadSize>> {
  // Starts the copies. Eight lanes take a row, one swizzle atom at a time.
  __forceinline__ void start(const PlainReader<T, kLength, kHeadSize>& from, u32 rows, auto& smem_tile) {
    static_for<kRows / 4>([&](int pass) {
      const u32 own = 4 * pass + lane() / 8;
      const T* row = from.data + u64(__shfl_sync(~0u, rows, own)) * kLength;
      const SmemAddress first =
          smem_tile.atoms[0].vector_at(threadIdx.x / 32 * kRows + pass % 2 * 4 + lane() / 8, lane() % 8);
      static_for<kHeadSize / 64>([&](int atom) {
        copy_vector_if(true, first + atom * sizeof(smem_tile.atoms[0]) + pass / 2 * 8 * kSwizzleBytes,
                       row + within_row<kLength, kHeadSize>(64 * atom + lane() % 8 * 8));
      });
    });
  }
  void store(auto&) const {}
  void finish(auto&) const { wait_for_copies(); }
};

// A `PagedLoader` looks up and decodes each row by itself, and so serves any format, page size and ring.
template <FlashConfig C, Features F, class T, class QueryReader, class KeyReader, class ValueReader>
struct PagedLoader {
  using Queries = Operand<QueryReader, T, F.terms, true>;
  using Keys = Operand<KeyReader, T, F.terms, true>;
  using Values = Operand<ValueReader, T, F.terms, true>;

  QueryReader queries;
  KeyReader keys;
  ValueReader values;

  template <class Problem, class Shared>
  class TileIterator {
   public:
    __forceinline__ TileIterator(const PagedLoader& loader, const Problem& problem, const WorkTile& work,
                                 Shared& shared)
        : loader_(loader), problem_(problem), work_(work), shared_(shared), next_(locate(work.last_tile)) {
      const int query =
          min(work.first_query + C.first_query() + int(lane()), problem.written_queries(work.sequence) - 1);
      Transfer<Queries, 16 * C.m_tiles, F.head_size> queries;
      queries.start(loader.queries, problem.query_row_index(work.sequence, query, work.head), shared.queries);
      queries.store(shared.queries);
    }

    __forceinline__ void start_keys(int first_key) {
      rows_ = problem_.kv_row_index(next_, work_.head / F.gqa_group());
      keys_.start(loader_.keys, rows_, shared_.keys);
      next_ = locate(first_key - C.keys);
    }
    __forceinline__ void start_values(int) { values_.start(loader_.values, rows_, shared_.values); }
    __forceinline__ void finish_keys() const { keys_.finish(shared_.keys); }
    __forceinline__ void finish_values() const { values_.finish(shared_.values); }

   private:
    static constexpr int kWarpRows = C.keys / C.warps;

    PageSlot locate(int first_key) const {
      return problem_.locate(work_.sequence,
                             work_.span.nearest(first_key + threadIdx.x / 32 * kWarpRows + lane() % kWarpRows));
    }

    const PagedLoader& loader_;
    const Problem& problem_;
    const WorkTile& work_;
    Shared& shared_;
    PageSlot next_;  // where this lane's key of the next tile lies, looked up one tile ahead
    u32 rows_;
    Transfer<Keys, kWarpRows, F.head_size> keys_;
    Transfer<Values, kWarpRows, F.value_size> values_;
  };
};

// An `Fp8Loader` copies the tiles that quantize_qkv.cuh has written in an earlier kernel.
template <FlashConfig C, Features F>
struct Fp8Loader {
  QuantizedQkv<F.head_size, C.channels> from;

  template <class Problem, class Shared>
  class TileIterator {
   public:
    __forceinline__ TileIterator(const Fp8Loader& loader, const Problem&, const WorkTile& work, Shared& shared)
        : from_(loader.from), work_(work), shared_(shared) {
      pdl_wait();
      copy(shared.queries, from_.queries[head() * from_.query_tiles + work.first_query / kTileQueries]);
    }

    __forceinline__ void start_keys(int first_key) { copy(shared_.keys, from_.keys[tile(first_key)]); }
    __forceinline__ void start_values(int first_key) {
      copy(shared_.values, from_.values[tile(first_key) * from_.kChannelSplits + work_.channel_split]);
    }
    void finish_keys() const { wait_for_copies(); }
    void finish_values() const { wait_for_copies(); }

   private:
    u64 head() const { return u64(work_.sequence.index) * F.heads + work_.head; }
    u64 tile(int first_key) const {
      return head() / F.gqa_group() * from_.key_tiles + u32(max(first_key, 0)) / kTileKeys;
    }

    template <class Tile>
    __forceinline__ static void copy(Tile& to, const Tile& from) {
      constexpr int kVectors = sizeof(Tile) / 16, kThreads = 32 * C.warps;
      const SmemAddress first = reinterpret_cast<uint4*>(&to) + threadIdx.x % kThreads;
      static_for<ceil_div(kVectors, kThreads)>([&](int pass) {
        const u32 vector = pass * kThreads + threadIdx.x % kThreads;
        copy_vector_if(vector < kVectors, first + 16 * kThreads * pass, reinterpret_cast<const uint4*>(&from) + vector);
      });
    }

    const QuantizedQkv<F.head_size, C.channels>& from_;
    const WorkTile& work_;
    Shared& shared_;
  };
};

}  // namespace jbs::attention
