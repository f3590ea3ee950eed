// This file shares out a plain matrix among the threads that quantize it for Hopper's FP8 matmul.
//
// A *row* runs along the matmul's K, and a *column* is a position in it. A thread takes a *run* of 32 columns in each
// of two adjacent rows. In a transposed matrix those two rows share a word, so either way a warp reads adjacent
// memory, and the values need no transposing.
//
// A *span* is the columns whose scales are chosen together. A cluster of CTAs takes one span of some rows.
#pragma once

#include "common/format/blocks_x2.cuh"
#include "common/format/weight_tile.cuh"
#include "common/ptx/mbarrier_cluster.cuh"

namespace jbs::sm90 {

constexpr int kRun = 32, kGroupK = 128;

// An `OperandPartition` is a kernel's compile-time shape. The generated source sets its fields by name, in
// jax_blockscale/backends/cuda/sm90/matmul/quantize.py.
struct OperandPartition {
  Encoding element;
  int pairs, runs;     // a CTA has a thread for each of `runs` adjacent runs in each of `pairs` row pairs
  int cluster_blocks;  // CTAs that share a span
  bool is_transposed;
  bool is_aligned;    // the matrix's innermost axis is a multiple of 8
  bool writes_tiles;  // the result is a weight's tiles, and not row-major activations
};

// An `OperandShape` holds a kernel's run-time sizes.
struct OperandShape {
  int rows, length;           // of a plain matrix
  int padded_rows, capacity;  // of its result
  int row_blocks, spans;      // clusters down a matrix, and along its rows
  int span_length;            // the columns in a span, unless a table lists the spans
};

// A `Span` is the plain matrix's columns from `first` to `end`, which become the result's from `to` on. Zeros pad it to
// whole scale groups.
struct Span {
  int first, end, to;
};

using RunCodes = Vector<u32, kRun / 4>;

// jax_blockscale/array/bit_layouts.py defines a weight tile's order. Each 16 of K of eight row pairs' even rows are a
// core matrix. These run along K, and those of the odd rows follow.
constexpr int kCoreMatrixBytes = 128, kOddRowBytes = kTileK / 16 * kCoreMatrixBytes;

// Returns where a weight's tiles hold the 16 codes of an even row that start at `k`.
inline u8* in_tiles(u8* tiles, const OperandShape& shape, u32 matrix, u32 even_row, u32 k) {
  const u64 row_tile = u64(matrix) * (shape.padded_rows / kTileN) + even_row / kTileN;
  u8* tile = tiles + (row_tile * (shape.capacity / kTileK) + k / kTileK) * sizeof(Tile<8, 0>);
  const u32 pair = even_row % kTileN / 2;
  return tile + (pair / 8 * 2 * kOddRowBytes + k % kTileK / 16 * kCoreMatrixBytes + pair % 8 * 16);
}

// A `RowPair` is one thread's two rows. Its columns count from the start of the span.
template <OperandPartition P, class T>
class RowPair {
 public:
  using Runs = Pair<Vector<T, kRun>>;

  // `spans` is the table of spans, or nullptr for spans of equal length.
  __forceinline__ RowPair(const OperandShape& shape, auto spans) : shape_(shape) {
    // Clusters that run together read adjacent memory.
    const u32 cluster = blockIdx.x / P.cluster_blocks, in_matrix = cluster % (shape.row_blocks * shape.spans);
    const u32 row_block = P.is_transposed ? in_matrix % shape.row_blocks : in_matrix / shape.spans;
    matrix = cluster / (shape.row_blocks * shape.spans);
    span_index = P.is_transposed ? in_matrix / shape.row_blocks : in_matrix % shape.spans;
    even_row = 2 * (row_block * P.pairs + pair());
    if constexpr (kSame<decltype(spans), decltype(nullptr)>) {
      const int first = span_index * shape.span_length;
      span = {first, first + min(shape.span_length, shape.length - first), first};
    } else {
      span = reinterpret_cast<const Span*>(spans)[span_index];
    }
  }

  // These two functions return the thread's place in its CTA.
  static u32 pair() { return (P.is_transposed ? threadIdx.x : threadIdx.x / 4) % P.pairs; }
  static u32 run() {
    return P.is_transposed ? threadIdx.x / P.pairs : threadIdx.x / (4 * P.pairs) * 4 + threadIdx.x % 4;
  }

  // Returns how many columns of the result the span fills.
  int padded_length() const {
    return min(ceil_div(span.end - span.first, kGroupK) * kGroupK, shape_.capacity - span.to);
  }

  // Loads the runs at `column`, with zeros outside the span and the matrix.
  __forceinline__ Runs load(const T* x, int column) const {
    const int room = span.end - span.first - column;
    const auto room_in = [&](int row) { return even_row + row < shape_.rows ? room : 0; };
    Runs runs;
    if constexpr (P.is_transposed) {
      const T* from = x + (u64(matrix) * shape_.length + span.first + column) * shape_.rows + even_row;
      u32 stride = shape_.rows;
      hold(stride);  // or its 32 multiples would be kept in registers from before a loop
      static_for<kRun>([&](int i) {
        const auto pair = load_first<2, P.is_aligned>(from + u64(stride) * i, i < room ? shape_.rows - even_row : 0);
        static_for<2>([&](int row) { runs[row][i] = pair[row]; });
      });
    } else {
      constexpr int kVector = 16 / sizeof(T);
      static_for<2>([&](int row) {
        const T* from = x + (u64(matrix) * shape_.rows + even_row + row) * shape_.length + span.first + column;
        Vector<Vector<T, kVector>, kRun / kVector> vectors;
        static_for<kRun / kVector>([&](int i) {
          vectors[i] = load_first<kVector, P.is_aligned>(from + i * kVector, room_in(row) - i * kVector);
        });
        runs[row] = __builtin_bit_cast(Vector<T, kRun>, vectors);
      });
    }
    return runs;
  }

  // Returns whether the result has this thread's even or odd `row`.
  bool is_stored(int row) const { return even_row + row < shape_.padded_rows; }

  // Stores the codes of the runs at `column`, unless that is past the padded span. The whole CTA must call it.
  __forceinline__ void store(u8* codes, int column, const Pair<RunCodes>& runs) const {
    if constexpr (P.is_transposed && !P.writes_tiles) {
      store_by_lines(codes, column, runs);
    } else if (column < padded_length()) {
      static_for<2>([&](int row) {
        if constexpr (P.writes_tiles) {
          if (is_stored(row)) store_in_tile(codes, row, span.to + column, runs[row]);
        } else {
          if (is_stored(row)) store_vector(in_rows(codes, even_row + row, column), runs[row]);
        }
      });
    }
  }

  u32 matrix, span_index;
  int even_row;
  Span span;

 private:
  using Codes16 = Vector<u32, 4>;

  u8* in_rows(u8* codes, int row, int column) const {
    return codes + (u64(matrix) * shape_.padded_rows + row) * shape_.capacity + span.to + column;
  }

  __forceinline__ void store_in_tile(u8* codes, int row, u32 k, const RunCodes& run) const {
    u8* to = in_tiles(codes, shape_, matrix, even_row, k) + row * kOddRowBytes;
    const auto halves = __builtin_bit_cast(Pair<Codes16>, run);
    static_for<2>([&](int half) { store_vector(to + half * kCoreMatrixBytes, halves[half]); });
  }

  // Here a warp's lanes hold different rows, and would each write a different cache line. So the CTA first exchanges
  // its codes through shared memory. The padding spares those accesses any bank conflict.
  __forceinline__ void store_by_lines(u8* codes, int column, const Pair<RunCodes>& runs) const {
    constexpr int kRowVectors = 2 * P.runs;
    __shared__ Codes16 vectors[P.pairs][2 * kRowVectors + 1];
    __syncthreads();  // an earlier call may still be reading
    static_for<2>([&](int row) { store_vector(&vectors[pair()][row * kRowVectors + 2 * run()], runs[row]); });
    __syncthreads();
    u32 thread = threadIdx.x;
    hold(thread);  // or the addresses below would be kept in registers from before a loop
    const int vector = thread % kRowVectors, own_column = column - run() * kRun + 16 * vector;
    static_for<4>([&](int i) {
      const int in_cta = i * P.pairs / 2 + thread / kRowVectors, row = even_row - 2 * pair() + in_cta;
      const auto own = load_vector<Codes16>(&vectors[in_cta / 2][in_cta % 2 * kRowVectors + vector]);
      if (row < shape_.padded_rows && own_column < padded_length()) store_vector(in_rows(codes, row, own_column), own);
    });
  }

  const OperandShape& shape_;
};

}  // namespace jbs::sm90
