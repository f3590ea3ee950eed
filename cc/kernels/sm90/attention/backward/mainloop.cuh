// `BackwardMainloop` has a consumer's five matmuls on wgmma. kernel.cuh puts their steps in order.
//
// A consumer has 64 keys, and keeps their dK and dV in registers. With heads of 256 those would not fit, so there both
// consumers have the same keys, and each keeps half of the channels.
//
// Each `start_*` issues and commits a group of MMAs, and `pin` keeps the compiler from moving a register's uses across
// the wait for it (sm90/wgmma.cuh). The wgmma wrappers `multiply_*` are in the generated source.
#pragma once

#include "common/ptx/fragments.cuh"
#include "sm90/attention/backward/softmax.cuh"

namespace jbs::attention {

template <BackwardConfig C, Features F, class T>
class BackwardMainloop {
  using Shared = BackwardShared<C, F>;
  using Keys = SmemTile<C.keys, F.head_size>;
  using Queries = SmemTile<C.queries, F.head_size>;
  static constexpr bool kSharesKeys = C.keys == 64;

 public:
  using Softmax = SoftmaxGradient<F, C.queries, T>;
  static constexpr int kChannels = kSharesKeys ? F.head_size / kConsumers : F.head_size;

  Accumulator<kChannels> dk{}, dv{};

  __forceinline__ BackwardMainloop(typename Shared::KeysAndValues& tile, int consumer)
      : tile_(tile), consumer_(consumer) {}

  int first_key() const { return kSharesKeys ? 0 : 64 * consumer_; }
  int first_channel() const { return kSharesKeys ? kChannels * consumer_ : 0; }

  // Sets to zero the keys and values from `count` on, and any NaN in the others, since even hidden ones are multiplied,
  // by zero. A query that does see a NaN has one in its statistics too. Both consumers must call this.
  __forceinline__ void clean_keys(int count) {
    constexpr int kRowThreads = kSwizzleBytes / 16, kPassRows = kConsumerThreads / kRowThreads;
    auto* own = reinterpret_cast<Vector<u32, 4>*>(&tile_) + threadIdx.x;
    const int rows_left = count - int(threadIdx.x / kRowThreads);
    static_for<sizeof(tile_) / 16 / kConsumerThreads>([&](int pass) {
      const bool exists = pass * kPassRows % C.keys < rows_left;
      auto vector = load_vector<Vector<u32, 4>>(own + pass * kConsumerThreads);
      static_for<4>([&](int i) { vector[i] = exists ? without_nans<T>(vector[i]) : 0; });
      store_vector(own + pass * kConsumerThreads, vector);
    });
    fence_async_proxy();
    sync_threads(kCleanKeysBarrier, kConsumerThreads);
  }

  // Starts S = K Q^T, and then dP = V dO^T.
  __forceinline__ void start_scores(Softmax& softmax, const auto& stage) {
    start_transposed(softmax.scores, tile_.keys, stage.queries);
    start_transposed(softmax.gradients, tile_.values, stage.cotangents);
  }

  // Stores dS for both consumers' dQ.
  __forceinline__ void store_ds(const Softmax& softmax, typename Shared::Ds& ds) const {
    const int row = 64 * consumer_ + warpgroup_thread() / 32 * 16 + threadIdx.x % 16;
    static_for<C.queries / 16>(
        [&](int slice) { store_fragment(ds.vector_at(row, 2 * slice + threadIdx.x % 32 / 16), softmax.ds[slice]); });
    fence_async_proxy();
  }

  // These two start dV += P dO, and dK += dS Q. Without `has_kv_gradients`, they commit no group.
  __forceinline__ void start_dv(Softmax& softmax, const auto& stage) { start_sum(dv, softmax.p, stage.cotangents); }
  __forceinline__ void start_dk(Softmax& softmax, const auto& stage) { start_sum(dk, softmax.ds, stage.queries); }

  // Releases the stage of queries. This must follow the wait for dV and dK.
  __forceinline__ void finish_dk_and_dv(Softmax& softmax, auto& pipeline) {
    if constexpr (C.has_kv_gradients) {
      pin_operands(dv, softmax.p);
      pin_operands(dk, softmax.ds);
    }
    pipeline.release_current();
  }

  // Starts this consumer's block of dQ = dS^T K.
  __forceinline__ void start_dq(Accumulator<64>& dq, const typename Shared::Ds& ds, int round) const {
    using Blocks = DqBlocks<C, F>;
    const Descriptor rows(ds.atoms[Blocks::query_atom(round, consumer_)].rows[kSharesKeys ? 64 * consumer_ : 0]);
    const Descriptor columns(&tile_.keys.atoms[Blocks::channel_atom(round, consumer_)]);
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
    const Descriptor rows(keys.atoms[0].rows[first_key()]), columns(&queries);
    begin_mma_group();
    static_for<F.head_size / 16>([&](auto slice) {
      multiply_scores<slice != 0>(result, rows.swizzled(Keys::slice_offset(slice)),
                                  columns.swizzled(Queries::slice_offset(slice)));
    });
    commit_mma_group();
  }

  __forceinline__ void start_sum(Accumulator<kChannels>& sum, Operand& operand, const Queries& queries) {
    if constexpr (C.has_kv_gradients) {
      const Descriptor columns(&queries.atoms[first_channel() / 64]);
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

  typename Shared::KeysAndValues& tile_;
  const int consumer_;
};

}  // namespace jbs::attention
