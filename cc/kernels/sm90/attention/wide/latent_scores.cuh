// These types have the first matmul of latent_decode.cuh: a tile of 64 keys times 16 query rows. They also leave the
// tile's values in shared memory, as 16-bit floats. They differ in how the keys get there.
//
// `start` starts on a chunk and stores the queries. `multiply` must be given a warpgroup's tiles in order, and waits
// for the other warps, so a warp may call it as soon as it has itself finished with the tile before. Between two calls,
// `load` is given the next tile. `key_at` and `channel_at` say which key a row of the tile has, and which channel a
// column. The wgmma wrapper `multiply_keys` is in the generated source.
#pragma once

#include "common/pipeline/tma_pipeline.cuh"
#include "sm90/attention/wide/latent_decoder.cuh"
#include "sm90/attention/wide/latent_stage.cuh"

namespace jbs::attention {

// A `LatentConsumer` is this thread's warpgroup, among the `kCount` of a CTA that multiply.
template <int kCount>
struct LatentConsumer {
  static constexpr int kAllThreads = kCount * kWarpgroupThreads;

  const int index = kCount == 1 ? 0 : warpgroup_index();  // kept, since that takes a shuffle

  void sync() const { sync_threads(kLatentBarriers + 1 + index, kWarpgroupThreads); }
  bool any(bool condition) const { return any_of_threads(kLatentBarriers + 1 + index, kWarpgroupThreads, condition); }
  static void sync_all() { sync_threads(kLatentBarriers, kAllThreads); }

  // These two methods are for a pair of consumers. Waiting for a turn also waits for this warpgroup's other warps.
  void wait_for_turn() const { sync_threads(kLatentTurnBarriers + index, kAllThreads); }
  void pass_turn() const { arrive_at(kLatentTurnBarriers + 1 - index, kAllThreads); }
};

// `DirectScores` is the base of the types whose one warpgroup loads its own tiles. An SM has two such CTAs.
template <class Keys, class Values>
class DirectScores {
 public:
  static constexpr int kConsumers = 1;
  static constexpr bool kHasProducer = false;
  struct Shared {};

  DirectScores(const Keys& keys, const Values& values, Shared&) : keys_(keys), values_(values) {}

  static int key_at(int row) { return row; }

 protected:
  // Looks up the key that this lane names in the tile from `first_key`.
  void locate(const auto& work, int first_key) {
    next_ = work.locate(first_key + wide_warp_row() + threadIdx.x % kWideWarpRows);
  }

  const Keys keys_;
  const Values values_;
  PageSlot next_;
};

// `PlainScores` copies a tile and waits for it. The SM's other CTA keeps the memory busy while this one multiplies.
template <Features F, class Keys, class Values>
struct PlainScores : DirectScores<Keys, Values> {
  using Tile = SmemTile<kWideTile, F.head_size>;
  using Queries = SmemTile<kLatentRows, F.head_size>;
  using DirectScores<Keys, Values>::DirectScores;

  static int channel_at(int column) { return column; }

  __forceinline__ void start(const auto& work, const auto* query, Queries& queries) {
    this->locate(work, work.chunk.keys.start);
    const int row = threadIdx.x / 8, vector = threadIdx.x % 8;
    const auto* from = query + u64(work.query_row_index(row)) * F.head_size + 8 * vector;
    static_for<Queries::kAtoms>(
        [&](int atom) { copy_vector_if(true, queries.atoms[atom].vector_at(row, vector), from + 64 * atom); });
    if (work.chunk.keys.start >= work.chunk.keys.end) wait_for_copies();  // since no tile will
  }

  void load(const auto&, int) const {}  // there is no room until the tile before is done with

  __forceinline__ LatentScores multiply(const auto& work, int first_key, const Queries& queries, Tile& tile) {
    const u32 rows = work.kv_row_index(this->next_);
    __syncthreads();
    WideRows<Values, F.value_size>(this->values_, rows).template store<true>(tile.atoms);
    WideRows<Keys, F.head_size - F.value_size>(this->keys_, rows).template store<true>(tile.atoms + F.value_size / 64);
    this->locate(work, first_key + kWideTile);
    wait_for_copies();
    fence_async_proxy();
    __syncthreads();

    Accumulator<kLatentRows> scores;
    const Descriptor a(&tile), b(&queries);
    pin(scores);
    begin_mma_group();
    static_for<F.head_size / 16>([&](auto slice) {
      multiply_keys<slice != 0>(scores, a.swizzled(Tile::slice_offset(slice)),
                                b.swizzled(Queries::slice_offset(slice)));
    });
    commit_mma_group();
    wait_for_mma_groups<0>();
    pin(scores);
    return {scores, {1, 1}};
  }
};

// `PackedScores` loads codes from global memory into registers, and so serves any format and any page size.
//
// The fence before the second matmul waits for any loads in flight. So those start after it, and arrive while
// that matmul runs.
template <Features F, class Keys, class Values>
class PackedScores : public DirectScores<Keys, Values> {
  using Decoder = LatentDecoder<F, Keys, Values>;

 public:
  using Tile = typename Decoder::Tile;
  using Queries = typename Decoder::Queries;
  using DirectScores<Keys, Values>::DirectScores;

  static int channel_at(int column) { return Decoder::channel_at(column); }

  __forceinline__ void start(const auto& work, const bfloat16* query, Queries& queries) {
    this->locate(work, work.chunk.keys.start);
    load(work, work.chunk.keys.start);
    Decoder::store_queries(work, query, queries, 4);
  }

  // Starts loading the tile from `first_key`, and looks up the one after it.
  __forceinline__ void load(const auto& work, int first_key) {
    const u32 rows = work.kv_row_index(this->next_);
    decoder_.value_fragment.load(this->values_, rows);
    decoder_.key_fragment.load(this->keys_, rows);
    this->locate(work, first_key + kWideTile);
  }

  __forceinline__ LatentScores multiply(const auto&, int, const Queries& queries, Tile& tile) {
    const auto& fragment = decoder_.value_fragment;
    const auto row_scale = [&](int half) { return fragment.scale_of(threadIdx.x % 32 / 4 + 8 * half, 1); };
    const Pair<float> row_scales{row_scale(0), row_scale(1)};
    if constexpr (Values::kHasExtremeScales) {
      if (__syncthreads_or(fragment.has_extreme_scales())) {
        return decoder_.template multiply<true>(row_scales, queries, tile, [](int) {});
      }
    } else {
      __syncthreads();
    }
    return decoder_.template multiply<false>(row_scales, queries, tile, [](int) {});
  }

 private:
  Decoder decoder_;
};

// `StagedScores` is for 4 bits, whose codes are few enough to stage in shared memory. An SM has one CTA, whose two
// consumers take every other tile. For each of them, a warp of the producer looks up and copies the next tile.
//
// The consumers take turns to decode, so that one's softmax and second matmul overlap the other's decoding.
template <Features F, class Keys, class Values>
class StagedScores {
  using Decoder = LatentDecoder<F, Keys, Values>;
  using Stage = LatentStage<Keys, Values>;
  using Pipeline = TmaPipeline<Stage, 1, 1, true>;

 public:
  static constexpr int kConsumers = 2;
  static constexpr bool kHasProducer = true;
  using Tile = typename Decoder::Tile;
  using Queries = typename Decoder::Queries;

  struct Shared {
    typename Pipeline::Stages stages[kConsumers];
    typename Pipeline::Barriers barriers[kConsumers];

    void init() {
      static_for<kConsumers>([&](int consumer) { barriers[consumer].init(4); });
      fence_barrier_init();
    }
  };

  __forceinline__ static void produce(const auto& grid, const Keys& keys, const Values& values, Shared& shared) {
    const int consumer = warp_index() % 4;
    if (consumer >= kConsumers) return;
    typename Pipeline::Producer pipeline{shared.stages[consumer], shared.barriers[consumer]};
    grid.for_each([&](const auto& work) __attribute__((always_inline)) {
      // Keys past the end, which will be masked, wrap around. Repeats of the nearest key would each take a copy.
      const Span span = work.chunk.keys;
      const auto row_of = [&](int key) {
        if (key >= span.end) key = span.start + u32(key - span.start) % (span.end - span.start);
        return work.kv_row_index(work.locate(key));
      };
#pragma unroll 1
      for (int first = span.start + consumer * kWideTile; first < span.end; first += kConsumers * kWideTile) {
        const Pair<u32> rows{row_of(first + threadIdx.x % 32), row_of(first + threadIdx.x % 32 + 32)};
        const auto copy = [&](Stage& stage) __attribute__((always_inline)) {
          static_for<2>([&](int half) { stage.copy(half, rows[half], keys, values, pipeline.barriers.full[0]); });
        };
        pipeline.produce(Stage::kCopiedBytes, [](Stage&, Barrier&) {}, copy);
      }
    });
  }

  StagedScores(const Keys&, const Values&, Shared& shared)
      : pipeline_{shared.stages[consumer_.index], shared.barriers[consumer_.index]},
        reader_(pipeline_.stages.payloads[0]) {}

  static int key_at(int row) { return Stage::key_at(row); }
  static int channel_at(int column) { return Decoder::channel_at(column); }

  __forceinline__ void start(const auto& work, const bfloat16* query, Queries& queries) const {
    Decoder::store_queries(work, query, queries, 4 * kConsumers);
    consumer_.sync_all();
  }

  void load(const auto&, int) const {}  // loads from the stage would only queue behind the second matmul

  __forceinline__ LatentScores multiply(const auto& work, int first_key, const Queries& queries, Tile& tile) {
    Decoder decoder;
    pipeline_.acquire();
    const Pair<float> row_scales = reader_.load(decoder.key_fragment, decoder.value_fragment);
    pipeline_.release_current();
    const bool has_extreme_scales =
        Values::kHasExtremeScales && consumer_.any(decoder.value_fragment.has_extreme_scales());

    const Span span = work.chunk.keys;
    const auto end_turn = [&](int atom) {
      if (atom == kLastAtomOfTurn && first_key + kWideTile < span.end) consumer_.pass_turn();
    };
    // Each path has the wait for its turn, so that the compiler can start decoding ahead of it.
    const auto in_turn = [&](auto is_slow) __attribute__((always_inline)) {
      if (first_key > span.start) consumer_.wait_for_turn();
      return decoder.template multiply<is_slow.value>(row_scales, queries, tile, end_turn);
    };
    return has_extreme_scales ? in_turn(Index<Values::kHasExtremeScales>{}) : in_turn(Index<0>{});
  }

 private:
  static constexpr int kLastAtomOfTurn = 5;  // the turns overlap a little, which hides the handover

  const LatentConsumer<kConsumers> consumer_;
  typename Pipeline::Consumer pipeline_;
  const typename Stage::template Reader<typename Decoder::KeyFragment, typename Decoder::ValueFragment> reader_;
};

}  // namespace jbs::attention
