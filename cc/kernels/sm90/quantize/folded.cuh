// This kernel quantizes a plain matrix to MXFP8 and folds it (common/format/fold_scales.cuh), in the form that Hopper's
// matmul reads. Each span of a row gets its own row scale. row_pairs.cuh defines the terms.
//
// No code can be folded until the whole span has been seen. So that the matrix is still read only once, a cluster holds
// its span's codes in registers, and its CTAs wait for each other's ranges. A longer span takes
// several *passes*, of which all but the first are read twice.
#pragma once

#include "common/format/fold_scales.cuh"
#include "sm90/quantize/row_pairs.cuh"

namespace jbs::sm90 {

template <OperandPartition P, class T>
class QuantizeFolded {
  using Range = FoldRange<P.element>;
  using Ranges = Pair<Range>;
  static constexpr int kStride = P.cluster_blocks * P.runs * kRun;  // the columns that a cluster takes in one pass

 public:
  // `row_scales` is [matrices, spans, rows]. `block_scales` is [matrices, blocks, rows], and is written in deep rows.
  __forceinline__ static void run(const T* x, auto spans, u8* codes, float* row_scales, u8* block_scales,
                                  const OperandShape& shape) {
    cluster_arrive();
    const RowPair<P, T> rows(shape, spans);
    const int first = (rank() * P.runs + rows.run()) * kRun;
    const int passes = max(ceil_div(rows.padded_length() - int(rank()) * P.runs * kRun, kStride), 1);

    // Quantize, and find the range of each row's scales. The passes go backwards, so the first one's blocks are held.
    Ranges ranges;
    Blocks blocks;
#pragma unroll 1
    for (int pass = passes - 1; pass >= 0; --pass) {
      blocks = quantized(rows.load(x, first + pass * kStride));
      static_for<2>([&](int row) { ranges[row].include({blocks.largest[row], blocks.bytes[row]}); });
    }
    ranges = over_cluster(ranges, rows.run(), rows.pair());
    static_for<2>([&](int row) {
      const u64 index = (u64(rows.matrix) * shape.spans + rows.span_index) * shape.padded_rows + rows.even_row + row;
      if (first == 0 && rows.is_stored(row)) row_scales[index] = ranges[row].row_scale();
    });

    // Fold and store.
#pragma unroll 1
    for (int pass = 0; pass < passes; ++pass) {
      u32 column = first + pass * kStride;
      hold(column);  // or each address would take registers to advance from pass to pass
      if (pass > 0) blocks = quantized(rows.load(x, column));
      static_for<2>([&](int row) {
        const int own_byte = ranges[row].fold(blocks.codes[row], blocks.largest[row], blocks.bytes[row]);
        if (ranges[row].is_deep() && column < rows.padded_length()) {
          const u64 block = u64(rows.matrix) * (shape.capacity / kRun) + (rows.span.to + column) / kRun;
          block_scales[block * shape.padded_rows + rows.even_row + row] = own_byte;
        }
      });
      rows.store(codes, column, blocks.codes);
    }
  }

 private:
  // `Blocks` holds an MX block of each row: its codes, the largest of their magnitudes, and its scale.
  struct Blocks {
    Pair<RunCodes> codes;
    Pair<u32> largest;
    Pair<int> bytes;
  };

  static u32 rank() { return blockIdx.x % P.cluster_blocks; }

  __forceinline__ static Blocks quantized(const typename RowPair<P, T>::Runs& runs) {
    Blocks blocks;
    static_for<2>([&](int row) {
      const float amax = largest_magnitude(runs[row]);
      const auto scale = choose_scale(float8_e8m0fnu{}, P.element, Rule::kRceil, amax, widen(runs[row]), 1.f);
      blocks.codes[row] = encode_run(P.element, scale, widen(runs[row]), ToNearest{});
      blocks.largest[row] = encode(P.element, scale.divide(amax), 0);
      blocks.bytes[row] = scale.stored;
    });
    return blocks;
  }

  // Joins the ranges of all the cluster's threads that have this row pair. Each CTA sends its own to all.
  __forceinline__ static Ranges over_cluster(Ranges own, int run, int pair) {
    static_assert(P.cluster_blocks <= P.runs);
    __shared__ Words<Ranges> of_runs[P.runs][P.pairs], of_ctas[P.cluster_blocks][P.pairs];
    const auto joined = [&](const auto& parts) {
      Ranges ranges;
      for (const auto& part : parts) {
        const auto other = load_vector<Ranges>(&part[pair]);
        static_for<2>([&](int row) { ranges[row].include(other[row]); });
      }
      return ranges;
    };
    store_vector(&of_runs[run][pair], own);
    __syncthreads();
    cluster_wait();  // every CTA has started, so its shared memory exists
    if (run < P.cluster_blocks) store_in(run, &of_ctas[rank()][pair], __builtin_bit_cast(u64, joined(of_runs)));
    cluster_sync();
    return joined(of_ctas);
  }
};

}  // namespace jbs::sm90
