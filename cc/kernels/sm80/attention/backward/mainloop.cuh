// `BackwardMainloop` has a warp's five matmuls on `mma.sync`. kernel.cuh puts their steps in order.
//
// A warp has 16 keys in the first four. In dQ, which sums over all the keys, it has a block of queries by channels.
#pragma once

#include "common/attention/backward/gradients.cuh"
#include "common/attention/backward/softmax.cuh"
#include "sm80/attention/square.cuh"

namespace jbs::attention {

template <BackwardConfig C, Features F>
struct BackwardShared {
  KeysAndValues<C, F> held;
  SmemTile<C.keys, round_up(C.queries, 64)> ds;  // dS transposed
  QueriesAndCotangents<C, F> step;
  KeyTile work;
};

template <BackwardConfig C, Features F, class T>
class BackwardMainloop {
  using Sums = KvSums<C, F>;
  using Dq = DqSums<C, F>;
  // These give the size of a warp's block of dQ, in M tiles of 16 queries and in channels.
  static constexpr int kDqTiles = smaller(C.queries / 16, 2), kDqWarpsAlongQueries = C.queries / 16 / kDqTiles;
  static constexpr int kDqChannels = F.head_size * kDqWarpsAlongQueries / (kConsumerThreads / 32);
  static_assert(Dq::kRounds == 1);

 public:
  using Softmax = SoftmaxGradient<F, C.queries, T>;

  Sums sums{int(threadIdx.x / kWarpgroupThreads)};

  __forceinline__ explicit BackwardMainloop(BackwardShared<C, F>& shared) : shared_(shared) {}

  // These two compute S = K Q^T, and dP = V dO^T.
  __forceinline__ void multiply_keys(Softmax& softmax) const {
    softmax.scores = multiply_transposed(shared_.held.keys, shared_.step.queries);
  }
  __forceinline__ void multiply_values(Softmax& softmax) const {
    softmax.gradients = multiply_transposed(shared_.held.values, shared_.step.cotangents);
  }

  // These two compute dV += P dO, and dK += dS Q.
  __forceinline__ void add_dv(const Softmax& softmax) { add_product(sums.dv, softmax.p, shared_.step.cotangents); }
  __forceinline__ void add_dk(const Softmax& softmax) { add_product(sums.dk, softmax.ds, shared_.step.queries); }

  // Stores dS for all warps' dQ.
  __forceinline__ void store_ds(const Softmax& softmax) const {
    if (Sums::kSharesKeys && sums.consumer > 0) return;
    static_for<C.queries / 4>([&](int i) {
      auto* pairs = static_cast<u32*>(shared_.ds.vector_at(sums.key(0), i / 2)) + i % 2 * 8 * kSwizzleBytes / 4;
      pairs[lane() % 4] = softmax.ds[i / 4][i % 4];
    });
  }

  // Adds this warp's block of dQ = dS^T K to `sum`, or if it `is_first`, stores it there.
  __forceinline__ void add_dq(typename Dq::Partial& sum, bool is_first) const {
    const u32 warp = threadIdx.x / 32;
    const u32 first_query = warp % kDqWarpsAlongQueries * 16 * kDqTiles;
    const u32 first_channel = warp / kDqWarpsAlongQueries * kDqChannels;
    DqStrip* strips = &sum.strips[Dq::strip_at(first_query, first_channel)];
    const auto for_each_fragment = [&](auto visit) {
      static_for<kDqTiles>([&](int m_tile) {
        static_for<kDqChannels / 8>([&](int n8) {
          visit(m_tile, n8, reinterpret_cast<float4*>(strips[m_tile].own(first_channel % 64 / 8)) + 32 * n8);
        });
      });
    };

    // The sum so far arrives during the MMAs. It bypasses L1, since other SMs write it.
    float4 earlier[kDqTiles][kDqChannels / 8] = {};
    if (!is_first) for_each_fragment([&](int m_tile, int n8, float4* own) { earlier[m_tile][n8] = __ldcg(own); });

    Accumulator<kDqChannels> dq[kDqTiles] = {};
    static_for<C.keys / 16>([&](int keys) {
      Fragment ds[kDqTiles];
      static_for<kDqTiles>(
          [&](int m_tile) { ds[m_tile] = by_rows<true>(shared_.ds, 16 * keys, first_query / 16 + m_tile); });
      static_for<kDqChannels / 16>([&](int slice) {
        const Fragment columns = by_halves<true>(shared_.held.keys, 16 * keys, first_channel / 16 + slice);
        static_for<kDqTiles>([&](int m_tile) { add_square(dq[m_tile], slice, ds[m_tile], columns); });
      });
    });

    for_each_fragment([&](int m_tile, int n8, float4* own) {
      const float4 before = earlier[m_tile][n8];
      const float* added = &dq[m_tile].values[4 * n8];
      __stcg(own, float4{before.x + added[0], before.y + added[1], before.z + added[2], before.w + added[3]});
    });
  }

 private:
  using Queries = SmemTile<C.queries, F.head_size>;

  __forceinline__ Accumulator<C.queries> multiply_transposed(SmemTile<C.keys, F.head_size>& keys,
                                                             Queries& queries) const {
    Accumulator<C.queries> result{};
    static_for<F.head_size / 16>([&](int slice) {
      const Fragment rows = by_halves<false>(keys, sums.first_key() + warpgroup_thread() / 32 * 16, slice);
      static_for<C.queries / 16>([&](int i) { add_square(result, i, rows, by_rows<false>(queries, 16 * i, slice)); });
    });
    return result;
  }

  __forceinline__ void add_product(auto& sum, const Fragment (&operand)[C.queries / 16], Queries& queries) const {
    if constexpr (C.has_kv_gradients) {
      const int first_row = sums.first_channel() / 64 * C.queries;  // each atom's rows follow those of the one before
      static_for<C.queries / 16>([&](int i) {
        static_for<Sums::kChannels / 16>([&](int slice) {
          add_square(sum, slice, operand[i], by_halves<true>(queries, first_row + 16 * i, slice));
        });
      });
    }
  }

  // Adds 16 rows times 16 columns to the columns of `accumulator` in `slice`.
  __forceinline__ static void add_square(auto& accumulator, int slice, const Fragment& rows, const Fragment& columns) {
    static_for<2>([&](int half) { add_mma<T>(accumulator, 2 * slice + half, rows, columns, half); });
  }

  // These two load a square. Its first two matrices are its first eight channels, or its first eight rows.
  template <bool kTransposes>
  __forceinline__ static Fragment by_halves(auto& smem_tile, int first_row, int slice) {
    return load_matrices<kTransposes>(square(smem_tile, first_row, slice, lane() % 16, lane() / 16));
  }
  template <bool kTransposes>
  __forceinline__ static Fragment by_rows(auto& smem_tile, int first_row, int slice) {
    return load_matrices<kTransposes>(
        square(smem_tile, first_row, slice, lane() / 16 * 8 + lane() % 8, lane() / 8 % 2));
  }

  BackwardShared<C, F>& shared_;
};

}  // namespace jbs::attention
