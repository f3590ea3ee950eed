// Quantizing as a kernel of its own, along either axis.
#pragma once

#include "common/format/blocks_x2.cuh"
#include "common/quantize/partition.cuh"

namespace jbs {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr int kStaticSharedBytes = 227 * 1024;
#else
constexpr int kStaticSharedBytes = 48 * 1024;
#endif

// `row_values` holds tensor scales, or where a block is a whole row, its largest magnitude. Without `seeds` it rounds
// to nearest. Either may be nullptr.
template <Sweep S, class Scale, Rule kRule, class T>
class Quantize {
  static constexpr bool kSweepsOneBlock = S.block_rows == S.rows && S.block == kSweepLength;
  static_assert(kRule != Rule::kMse || (S.run == S.block && S.block_rows == 1));
  static_assert(S.run <= S.block || S.block == 0 || !S.scales_by_block);
  static_assert(S.block_rows == 1 || kSweepsOneBlock || (S.run == S.block && S.rows % S.block_rows == 0));

 public:
  // No thread leaves early, since lanes exchange their largest values.
  __forceinline__ static void run(const T* x, auto row_values, auto seeds, u8* data, StoredScale<Scale>* scales,
                                  const Matrices& m) {
    const Corner corner = corner_of<S>(m, blockIdx.x);
    const int row = corner.row + threadIdx.x / S.row_threads();
    const int column = corner.column + threadIdx.x % S.row_threads() * S.run;
    const u64 row_index = u64(corner.matrix) * m.rows + smaller(row, m.rows - 1);

    float row_value = 1;
    if constexpr (!kSame<decltype(row_values), decltype(nullptr)>) row_value = row_values[row_index];
    const auto parts = load_parts(x, m, corner, row, column);
    static_for<S.run / kPart>([&](int i) {
      const int start = column + i * kPart;
      const float amax = S.block == 0 ? row_value : block_amax(parts[i]);
      const auto scale = choose_scale(Scale{}, S.element, kRule, amax, widen(parts[i]), row_value);
      if (row >= m.rows || start >= m.capacity) return;

      const auto codes = encode(scale, row_value, parts[i], rounding(seeds, row_index, start));
      // With the offsets found before the loop, the compiler puts a run's two stores far apart, which is slower.
      const u64 first_code = codes_offset<S>(m, corner.matrix, row, column);
      store_codes<S.element.bits>(data + first_code + i * kPart / 8 * S.element.bits, codes, scale.is_finite);
      if (row % S.block_rows == 0 && (S.block == 0 ? start : start % larger(S.block, 1)) == 0) {
        scales[scale_offset<S>(m, corner.matrix, row, column) + i] = scale.stored;
      }
    });
  }

  // Where a block is a whole row and lies along memory, one block of threads reads it twice, the second time from
  // cache.
  __forceinline__ static void run_rows(const T* x, decltype(nullptr), auto seeds, u8* data, StoredScale<Scale>* scales,
                                       const Matrices& m) {
    const u32 matrix = blockIdx.x / m.rows, row = blockIdx.x % m.rows;
    float amax = 0;
#pragma unroll 4
    for (u32 column = threadIdx.x * S.run; column < m.length; column += S.threads() * S.run) {
      amax = max_or_nan(amax, largest_magnitude(load_along(x, m, matrix, row, column)));
    }
    const auto scale =
        choose_scale(Scale{}, S.element, kRule, max_of_block<S.threads()>(amax), Vector<float, 1>{}, 1.f);
    if (threadIdx.x == 0) scales[blockIdx.x] = scale.stored;
#pragma unroll 2
    for (u32 column = threadIdx.x * S.run; column < m.capacity; column += S.threads() * S.run) {
      const Run values = load_along(x, m, matrix, row, column);
      const auto codes = encode(scale, 1.f, values, rounding(seeds, blockIdx.x, column));
      store_codes<S.element.bits>(data + codes_offset<S>(m, matrix, row, column), codes, scale.is_finite);
    }
  }

  // A first pass, for what spans more than one sweep. `tops` is [batch, sweeps of a row, rows]: the largest
  // magnitude in each, leaving out blocks that are not finite unless a block is the whole row. It runs backwards,
  // so that the second pass starts on what is still in L2.
  __forceinline__ static void find_tops(const T* x, float* tops, const Matrices& m) {
    const Corner corner = corner_of<S>(m, m.sweeps - 1 - blockIdx.x);
    const int row = corner.row + threadIdx.x / S.row_threads(), offset = threadIdx.x % S.row_threads() * S.run;
    const auto parts = load_parts(x, m, corner, row, corner.column + offset);
    float top = 0;
    static_for<S.run / kPart>([&](int i) {
      const float amax = block_amax(parts[i]);
      top = max_or_nan(top, S.block == 0 || to_bits(amax) < kInfinityBits ? amax : 0);
    });
    top = max_of_lanes<S.row_threads()>(top);
    const u64 sweep = u64(corner.matrix) * m.length_sweeps + corner.column / kSweepLength;
    if (offset == 0 && row < m.rows) tops[sweep * m.rows + row] = top;
  }

 private:
  using Run = Vector<T, S.run>;
  static constexpr int kPart = S.block == 0 ? S.run : smaller(S.run, S.block);  // of a run, under one scale
  using Part = Vector<T, kPart>;
  static constexpr int kPiece = 16 / sizeof(T);
  using Piece = Vector<T, kPiece>;

  static ToNearest rounding(decltype(nullptr), u64, u32) { return {}; }
  static Stochastically rounding(const u32* seeds, u64 row, u32 column) {
    return {column, seeds[2 * row], seeds[2 * row + 1]};
  }

  __forceinline__ static auto encode(const auto& scale, float tensor_scale, const Part& values, auto round) {
    constexpr bool kTakesPairs = kSame<T, bfloat16> && kSame<decltype(round), ToNearest>;
    if constexpr (kTakesPairs && kSame<Scale, float8_e8m0fnu> && S.element.bits < 8) {
      return encode_pairs(S.element, scale.divide, values);
    } else if constexpr (kTakesPairs && kSame<Scale, float8_e4m3fn> && S.element.bits == 4) {
      return encode_by_midpoints(tensor_scale, widen(Scale{u8(larger(scale.stored, 1))}), values);
    } else {
      return encode_run(S.element, scale, widen(values), round);
    }
  }

  // Zeros past the first `room` elements.
  static Piece load_piece(const T* from, int room) {
    if constexpr (S.is_aligned) {
      uint4 words{};
      if (room > 0) words = *reinterpret_cast<const uint4*>(from);
      return __builtin_bit_cast(Piece, words);
    } else {
      Piece piece{};
      static_for<kPiece>([&](int i) {
        if (i < room) piece[i] = from[i];
      });
      return piece;
    }
  }

  __forceinline__ static auto load_parts(const T* x, const Matrices& m, Corner corner, int row, int column) {
    Run run;
    if constexpr (!S.is_transposed) {
      run = load_along(x, m, corner.matrix, row, column);
    } else if constexpr (sizeof(T) * S.rows * kSweepLength < kStaticSharedBytes) {
      run = load_across(x, m, corner);
    } else {  // each eight rows are still one sector
      const T* from = x + plain_offset<S>(m, corner.matrix, row, column);
      static_for<S.run>([&](int i) { run[i] = row < m.rows && column + i < m.length ? from[u64(m.rows) * i] : T{}; });
    }
    return __builtin_bit_cast(Vector<Part, S.run / kPart>, run);
  }

  __forceinline__ static Run load_along(const T* x, const Matrices& m, u32 matrix, int row, int column) {
    const T* from = x + plain_offset<S>(m, matrix, row, column);
    const int room = row < m.rows ? m.length - column : 0;
    Vector<Piece, S.run / kPiece> pieces;
    static_for<S.run / kPiece>([&](int i) { pieces[i] = load_piece(from + i * kPiece, room - i * kPiece); });
    return __builtin_bit_cast(Run, pieces);
  }

  // The block turns its part round in shared memory. The padding puts a row's runs, and neighbouring lines, in
  // different banks.
  __forceinline__ static Run load_across(const T* x, const Matrices& m, Corner corner) {
    constexpr bool kLoadsMatrices = sizeof(T) == 2 && S.row_threads() == 4;
    struct alignas(16) Band {
      T lines[S.run][S.rows + kPiece * kLoadsMatrices];
      u8 skew[S.run];
    };
    __shared__ Band bands[S.row_threads()];

    constexpr int kLinePieces = S.rows / kPiece, kLinesAtOnce = S.threads() / kLinePieces;
    const int first_line = threadIdx.x / kLinePieces, row = threadIdx.x % kLinePieces * kPiece;
    const T* from = x + plain_offset<S>(m, corner.matrix, corner.row + row, corner.column + first_line);
    Vector<Piece, S.run / kPiece> pieces;
    static_for<S.run / kPiece>([&](int i) {
      const bool exists = corner.column + first_line + i * kLinesAtOnce < m.length;
      pieces[i] = load_piece(from + u64(m.rows) * (i * kLinesAtOnce), exists ? m.rows - corner.row - row : 0);
    });
    __syncwarp();  // or ptxas may make a load wait for the registers of an earlier one
    static_for<S.run / kPiece>([&](int i) {
      const u32 line = first_line + i * kLinesAtOnce;
      store_vector(&bands[line / S.run].lines[line % S.run][row], pieces[i]);
    });
    __syncthreads();

    if constexpr (kLoadsMatrices) {
      static_for<S.run / kPiece>([&](int i) {
        const auto line = [&](int band, int index) {
          return &bands[band].lines[kPiece * i + index][threadIdx.x / 32 * 8];
        };
        pieces[i] = __builtin_bit_cast(Piece, load_column(line));
      });
      return __builtin_bit_cast(Run, pieces);
    } else {
      Run values;
      const Band& band = bands[threadIdx.x % S.row_threads()];
      static_for<S.run>([&](int i) { values[i] = band.lines[i][threadIdx.x / S.row_threads()]; });
      return values;
    }
  }

  __forceinline__ static float block_amax(const Part& values) {
    if constexpr (S.block_rows == 1) {
      return max_of_lanes<larger(S.block / S.run, 1)>(largest_magnitude(values));
    } else if constexpr (kSweepsOneBlock) {
      return max_of_block<S.threads()>(largest_magnitude(values));
    } else {  // a block's rows lie in several warps
      __shared__ float of_runs[S.rows][S.row_threads()];
      const u32 row = threadIdx.x / S.row_threads(), block = threadIdx.x % S.row_threads();
      of_runs[row][block] = largest_magnitude(values);
      __syncthreads();
      float amax = 0;
      static_for<S.block_rows>([&](int i) { amax = max_or_nan(amax, of_runs[row - row % S.block_rows + i][block]); });
      return amax;
    }
  }
};

}  // namespace jbs
