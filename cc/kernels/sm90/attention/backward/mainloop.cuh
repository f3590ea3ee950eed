// `BackwardMainloop` has a consumer's five matmuls on wgmma. kernel.cuh puts their steps in order.
//
// Each `start_*` issues and commits a group of MMAs, and `pin` keeps the compiler from moving a register's uses across
// the wait for it (sm90/wgmma.cuh). The wgmma wrappers `multiply_*` are in the generated source.
#pragma once

#include "common/attention/backward/softmax.cuh"
#include "common/ptx/fragments.cuh"
#include "sm90/attention/backward/shared.cuh"

namespace jbs::attention {

template <BackwardConfig C, Features F, class T>
class BackwardMainloop {
  using Shared = BackwardShared<C, F>;
  using Keys = SmemTile<C.keys, F.head_size>;
  using Queries = SmemTile<C.queries, F.head_size>;
  using Sums = KvSums<C, F>;
  static constexpr int kChannels = Sums::kChannels;

 public:
  using Softmax = SoftmaxGradient<F, C.queries, T>;

  Sums sums;

  __forceinline__ BackwardMainloop(const KeysAndValues<C, F>& tile, int consumer) : sums{consumer}, tile_(tile) {}

  // Starts S = K Q^T, and then dP = V dO^T.
  __forceinline__ void start_scores(Softmax& softmax, const auto& stage) {
    start_transposed(softmax.scores, tile_.keys, stage.queries);
    start_transposed(softmax.gradients, tile_.values, stage.cotangents);
  }

  // Stores dS for both consumers' dQ.
  __forceinline__ void store_ds(const Softmax& softmax, typename Shared::Ds& ds) const {
    const int row = 64 * sums.consumer + warpgroup_thread() / 32 * 16 + threadIdx.x % 16;
    static_for<C.queries / 16>(
        [&](int slice) { store_fragment(ds.vector_at(row, 2 * slice + threadIdx.x % 32 / 16), softmax.ds[slice]); });
  }

  // These two start dV += P dO, and dK += dS Q. Without `has_kv_gradients`, they commit no group.
  __forceinline__ void start_dv(Softmax& softmax, const auto& stage) {
    start_sum(sums.dv, softmax.p, stage.cotangents);
  }
  __forceinline__ void start_dk(Softmax& softmax, const auto& stage) { start_sum(sums.dk, softmax.ds, stage.queries); }

  // Releases the stage of queries. This must follow the wait for dV and dK.
  __forceinline__ void finish_dk_and_dv(Softmax& softmax, auto& pipeline) {
    if constexpr (C.has_kv_gradients) {
      pin_operands(sums.dv, softmax.p);
      pin_operands(sums.dk, softmax.ds);
    }
    pipeline.release_current();
  }

  // Starts this consumer's four strips of dQ = dS^T K.
  __forceinline__ void start_dq(Accumulator<64>& dq, const typename Shared::Ds& ds, int round) const {
    using Dq = DqSums<C, F>;
    const int strip = round * Dq::kStrips + 4 * sums.consumer;
    const Descriptor rows(ds.atoms[Dq::first_query(strip) / 64].rows[Sums::kSharesKeys ? 64 * sums.consumer : 0]);
    const Descriptor columns(&tile_.keys.atoms[Dq::first_channel(strip) / 64]);
    begin_mma_group();
    static_for<C.keys / 16>([&](auto slice) {
      multiply_dq<slice != 0>(dq, rows.across_atoms(16 * slice, sizeof(ds.atoms[0])),
                              columns.across_atoms(16 * slice, sizeof(tile_.keys.atoms[0])));
    });
    commit_mma_group();
  }

 private:
  using Operand = Fragment[C.queries / 16];

  __forceinline__ void start_transposed(Accumulator<C.queries>& result, const Keys& keys, const Queries& queries) {
    const Descriptor rows(keys.atoms[0].rows[sums.first_key()]), columns(&queries);
    begin_mma_group();
    static_for<F.head_size / 16>([&](auto slice) {
      multiply_scores<slice != 0>(result, rows.swizzled(Keys::slice_offset(slice)),
                                  columns.swizzled(Queries::slice_offset(slice)));
    });
    commit_mma_group();
  }

  __forceinline__ void start_sum(Accumulator<kChannels>& sum, Operand& operand, const Queries& queries) {
    if constexpr (C.has_kv_gradients) {
      const Descriptor columns(&queries.atoms[sums.first_channel() / 64]);
      pin_operands(sum, operand);
      begin_mma_group();
      static_for<C.queries / 16>([&](int slice) {
        multiply_dkv<true>(sum, operand[slice], columns.across_atoms(16 * slice, sizeof(queries.atoms[0])));
      });
      commit_mma_group();
    }
  }

  __forceinline__ static void pin_operands(Accumulator<kChannels>& sum, Operand& operand) {
    pin(sum);
    static_for<C.queries / 16>([&](int slice) { pin(operand[slice]); });
  }

  const KeysAndValues<C, F>& tile_;
};

}  // namespace jbs::attention
