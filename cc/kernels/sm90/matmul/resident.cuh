// For a few rows of x, the activations are *resident*: the consumers put all of them in shared memory before their
// first tile, by way of any prologue (common/prologue.cuh). The pipeline then holds only weights, so under PDL it fills
// while the kernel that writes x is still running.
//
// The mainloop uses `mma.sync`, which takes fewer issue slots than a `wgmma` of eight columns, and which lets each row
// of x be stored once. A thread has so few accumulators that it is cheaper to scale each block's sums than an integer
// weight's codes.
#pragma once

#include "common/format/decode_bf16.cuh"
#include "common/pipeline/tma_pipeline.cuh"
#include "common/prologue.cuh"
#include "common/ptx/mma.cuh"
#include "sm90/matmul/config.cuh"

namespace jbs::sm90 {

// `Weights` is the loader that would serve more rows. The MMAs take operands of type T, and each activation is the sum
// of `kTerms` of those. A team holds its row in `kRuns` runs for each thread.
template <Config C, class Weights, class T, int kRuns>
struct ResidentLoader {
  using Decoder = typename Weights::Decoder;
  using Operand = T;
  static constexpr int kTerms = Weights::kTerms;
  static constexpr int kTeamThreads = C.consumers() * kWarpgroupThreads / C.resident_rows;
  using Team = RowTeam<kTeamThreads, kRuns, C.resident_rows>;

  struct alignas(1024) Stage {
    decltype(Weights::Stage::weights) weights;
  };
  using Pipeline = TmaPipeline<Stage, C.stages, 1>;

  // More loads than this at once would delay the first stage, and the loads of other kernels.
  static constexpr int kStagesInFlight = sizeof(Stage) < 20480 ? 2 : 3;

  // `Operands` has one term of x for 64 of K. In each half, a lane finds its B operands for two MMAs.
  struct Operands {
    Vector<u32, 4> halves[2][4 * C.resident_rows];
  };

  Weights weights;
  Operands (*x)[kTerms];  // for each tile of K, up to a whole number of steps

  void prefetch_maps() const { weights.prefetch_weight_map(); }
  void prefetch_weights(const Problem& problem, const Work& work, int steps) const {
    weights.prefetch_weights(problem, work, steps);
  }

  // Fills a stage for each step of `work`. The whole producer warp calls it.
  __forceinline__ void load(typename Pipeline::Producer& pipeline, const Problem& problem, const Work& work) const {
    const auto copy_weights = weights.weight_copier(problem, work);
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step) {
      pipeline.limit_in_flight(kStagesInFlight);
      pipeline.produce(sizeof(Stage::weights),
                       [&](Stage& stage, Barrier& barrier) { copy_weights(stage, step, barrier); });
    }
  }

  // Fills `x` with what `prologue(team)` returns, and with zeros past K. All the consumers call it.
  __forceinline__ void fill_x(const Problem& problem, int k, auto prologue) const {
    const int row = threadIdx.x / kTeamThreads;
    const Team team{u64(min(row, problem.m - 1)), k, blockIdx.x == 0 && row < problem.m};
    const auto values = prologue(team);
    const int padded_k = round_up(problem.k_tiles, C.block_k_tiles()) * kTileK;
    static_for<kRuns>([&](int run) {
      const u32 column = Team::column(run), word = column % kTileK / Team::kRun;
      if (column >= padded_k) return;
      auto rest = column < k ? Team::run_of(values, run) : Vector<float, Team::kRun>{};
      static_for<kTerms>([&](int term) {
        const auto words = __builtin_bit_cast(Vector<u32, 4>, take_term(rest));
        static_for<4>(
            [&](int lane) { x[column / kTileK][term].halves[word / 4][4 * row + lane][word % 4] = words[lane]; });
      });
    });
    sync_threads(kPrologueBarrier, C.consumers() * kWarpgroupThreads);
  }

 private:
  // Returns the nearest values of type T, and leaves the remainders. It must match `as_bfloat16` in
  // jax_blockscale/backends/gpu/matmul/operands.py.
  __forceinline__ static Vector<T, Team::kRun> take_term(Vector<float, Team::kRun>& values) {
    if constexpr (kTerms == 1) return narrow<T>(values);
    constexpr float kLargest = 0x1.fep127f;
    Vector<float, Team::kRun> term;
    static_for<Team::kRun>([&](int i) {
      const bool is_finite = op::is_finite(values[i]);
      term[i] = round_to<T>(is_finite ? fminf(fmaxf(values[i], -kLargest), kLargest) : values[i]);
      values[i] = is_finite ? values[i] - term[i] : 0;
    });
    return narrow<T>(term);
  }
};

template <Config C, class Loader>
struct ResidentMainloop {
  using Decoder = typename Loader::Decoder;
  static constexpr float kAccScale = Decoder::kAccScale;
  static constexpr bool kScalesRows = false;
  static_assert(C.block_m == kFragmentM && C.wg_n_tiles == 1 && (Decoder::kTerms == 1 || Decoder::kOffersCodes));

  __forceinline__ static void multiply(const Loader& loader, typename Loader::Pipeline::Consumer& pipeline,
                                       Accumulator<C.block_m> (&acc)[1], const Problem&, const Work& work, int wg_n,
                                       int wg_k) {
    const auto read_tile = decltype(loader.weights)::tile_reader();
    const int lane = threadIdx.x % 32;
    // Lanes that stand for no row load nothing, which spares shared memory most of its reads of x.
    const bool has_row = lane < 4 * C.resident_rows;
    Vector<u32, 4> columns[C.wg_k_tiles][Loader::kTerms][2] = {};
    Vector<float, 4> sums{};
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step) {
      const auto* x = loader.x + step * C.block_k_tiles() + wg_k * C.wg_k_tiles;
      static_for<C.wg_k_tiles * Loader::kTerms * 2>([&](int i) {
        const int k = i / 2 / Loader::kTerms, term = i / 2 % Loader::kTerms;
        load_shared_if(has_row, columns[k][term][i % 2], &x[k][term].halves[i % 2][lane]);
      });
      const auto& stage = pipeline.acquire();
      static_for<C.wg_k_tiles>([&](int k) {
        const auto packed = read_tile(stage, wg_n, wg_k * C.wg_k_tiles + k);
        if constexpr (Decoder::kOffersCodes) {
          add_scaled_blocks(sums, packed, columns[k]);
        } else {
          static_for<Decoder::kSlices>(
              [&](int i) { add_slice(sums, as_terms(Decoder::decode(packed, i))[0], columns[k], i); });
        }
      });
      pipeline.release_current();
    }
    static_for<4>([&](int i) { acc[0].values[i] = sums[i]; });
  }

 private:
  using Columns = Vector<u32, 4>[Loader::kTerms][2];

  __forceinline__ static void add_slice(Vector<float, 4>& sums, const Fragment& rows, const Columns& columns,
                                        int slice) {
    static_for<Loader::kTerms>([&](int term) {
      const Vector<u32, 4>& words = columns[term][slice / 2];
      jbs::mma<typename Loader::Operand>(sums, rows, {words[slice % 2 * 2], words[slice % 2 * 2 + 1]});
    });
  }

  // Multiplies a tile's codes as they are, and then scales the sums of each block.
  __forceinline__ static void add_scaled_blocks(Vector<float, 4>& sums, const auto& packed, const Columns& columns) {
    constexpr int kBlockSlices = Decoder::kSlices / Decoder::kBlocks;
    static_for<Decoder::kBlocks>([&](int block) {
      const int first = block * kBlockSlices;
      Vector<float, 4> unscaled{};
      static_for<kBlockSlices>(
          [&](int i) { add_slice(unscaled, Decoder::codes(packed, first + i), columns, first + i); });
      const auto scales = Decoder::scales(packed, first);
      static_for<4>([&](int i) {
        if (i % 2 < C.resident_rows) sums[i] = fmaf(unscaled[i], scales[i / 2], sums[i]);
      });
    });
  }

  static void load_shared_if(bool condition, Vector<u32, 4>& words, const void* from) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];}"
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                 : "r"(shared_address(from)), "r"(int(condition))
                 : "memory");
  }
};

}  // namespace jbs::sm90
