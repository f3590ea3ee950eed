// A mainloop has a consumer's two matmuls on wgmma: Q times K transposed, and P times V. There is one for 16-bit
// operands and one for 8-bit operands. flash.cuh puts their steps in order.
//
// Each `start_*` issues and commits a group of MMAs. The matching `finish_*` must follow the wait for that group, and
// releases the stage that it read. `pin` keeps the compiler from moving a register's uses across those points
// (sm90/wgmma.cuh). The wgmma wrappers `multiply_keys` and `multiply_values` are in the generated source.
#pragma once

#include "common/attention/smem_tile.cuh"
#include "common/attention/softmax.cuh"
#include "sm90/attention/config.cuh"

namespace jbs::attention {

// `Mainloop16Bit` multiplies operands of type T. Each operand has `F.terms` terms, whose swizzle atoms alternate.
template <FlashConfig C, Features F, class T>
class Mainloop16Bit {
 public:
  using Queries = SmemTile<C.queries(), F.terms * F.head_size>;
  using Keys = SmemTile<C.keys, F.terms * F.head_size>;
  using Values = SmemTile<C.keys, F.terms * F.value_size>;

  Softmax16Bit<F, C.keys, C.channels, T> softmax;

  __forceinline__ Mainloop16Bit(const Queries& queries, int group) : queries_(queries.atoms[0].rows[64 * group]) {}

  __forceinline__ void start_logits(const Keys& keys) {
    const Descriptor tile(&keys);
    pin(softmax.p.scores);
    pin(softmax.out);
    begin_mma_group();
    for_each_term_pair<F.terms, F.terms, F.terms>([&](auto query_term, auto key_term) {
      // The very first MMA overwrites the scores, and the others add to them.
      constexpr bool kLeads = query_term.value == 0 && key_term.value == F.terms - 1;
      static_for<F.head_size / 16>([&](auto slice) {
        const auto of = [&](int term) { return (slice / 4 * F.terms + term) * 4 + slice % 4; };
        multiply_keys<!kLeads || slice != 0>(softmax.p.scores, queries_.swizzled(Queries::slice_offset(of(query_term))),
                                             tile.swizzled(Keys::slice_offset(of(key_term))));
      });
    });
    commit_mma_group();
  }

  __forceinline__ void finish_logits(auto& pipeline) {
    pin(softmax.p.scores);
    pipeline.release_current();
  }
  __forceinline__ void exponentiate(const auto& rows, int first_key) {
    softmax.p.exponentiate(rows, first_key);
    pin(softmax.p.scores);
  }
  // Returns true, but in a way that the compiler cannot foresee and that depends on the softmax.
  bool has_exponentiated() const { return softmax.p.row_sum[0] + softmax.p.row_sum[1] != -1; }

  __forceinline__ void cast() {
    softmax.cast();
    pin_probabilities();
    pin(softmax.out);
  }

  __forceinline__ void start_values(const Values& values) {
    const Descriptor tile(&values);
    begin_mma_group();
    for_each_term_pair<F.terms, F.terms, F.terms>([&](int term, int value_term) {
      static_for<C.keys / 16>([&](int slice) {
        multiply_values<true>(softmax.out, softmax.p.operand[slice][term],
                              tile.across_atoms(value_term * C.keys + 16 * slice, F.terms * sizeof(values.atoms[0])));
      });
    });
    commit_mma_group();
  }

  __forceinline__ void finish_values(auto& pipeline) {
    pin_probabilities();
    pin(softmax.out);
    pipeline.release_current();
  }

 private:
  __forceinline__ void pin_probabilities() {
    static_for<C.keys / 16 * F.terms>([&](int i) { pin(softmax.p.operand[i / F.terms][i % F.terms]); });
  }

  const Descriptor queries_;
};

// `MainloopFp8` multiplies quantized tiles. The tensor cores keep few bits of an FP8 accumulator, so each tile's P
// times V starts from zero, and `finish_values` promotes it.
template <FlashConfig C, Features F>
class MainloopFp8 {
  static_assert(C.keys == kTileKeys);

 public:
  using Queries = QuantizedQueries<F.head_size>[C.consumers];
  using Keys = QuantizedKeys<F.head_size>;
  using Values = QuantizedValues<C.channels>;

  SoftmaxFp8<F, C.channels> softmax;

  __forceinline__ MainloopFp8(const Queries& queries, int group) : softmax(queries[group]), queries_(&queries[group]) {}

  __forceinline__ void start_logits(const Keys& keys) {
    const Descriptor tile(&keys);
    key_scale_ = keys.scale;
    pin(softmax.p.scores);
    begin_mma_group();
    static_for<F.head_size / 32>([&](auto slice) {
      multiply_keys<slice != 0>(softmax.p.scores, queries_.unswizzled<F.head_size>(slice),
                                tile.unswizzled<F.head_size>(slice));
    });
    commit_mma_group();
  }

  __forceinline__ void finish_logits(auto& pipeline) {
    pin(softmax.p.scores);
    pin(key_scale_);
    pipeline.release_current();
  }

  __forceinline__ void exponentiate(const auto& rows, int first_key) {
    softmax.exponentiate(rows, first_key, key_scale_);
    pin(softmax.p.scores);
  }
  bool has_exponentiated() const { return true; }

  __forceinline__ void cast() {
    softmax.p.cast();
    static_for<C.keys / 32>([&](int slice) { pin(softmax.p.operand[slice]); });
  }

  __forceinline__ void start_values(const Values& values) {
    const Descriptor tile(&values);
    value_scale_ = values.scale;
    begin_mma_group();
    static_for<C.keys / 32>([&](auto slice) {
      multiply_values<slice != 0>(softmax.tile_out, softmax.p.operand[slice], tile.unswizzled<C.keys>(slice));
    });
    commit_mma_group();
  }

  __forceinline__ void finish_values(auto& pipeline) {
    static_for<C.keys / 32>([&](int slice) { pin(softmax.p.operand[slice]); });
    pin(softmax.tile_out);
    pin(value_scale_);
    pipeline.release_current();
    softmax.add_tile(value_scale_);
    static_for<C.channels / 2>([&](int i) { pin(softmax.out[i]); });
    pin(softmax.row_sum[0]);
    pin(softmax.row_sum[1]);
    pin(softmax.tile_out);
  }

 private:
  const Descriptor queries_;
  float key_scale_, value_scale_;
};

}  // namespace jbs::attention
