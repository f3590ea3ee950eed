// These kernels quantize an array whose blocks lie along either axis. partition.cuh defines rows, tiles and runs.
#pragma once

#include "common/format/blocks_x2.cuh"
#include "common/quantize/partition.cuh"

namespace jbs {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr int kStaticSharedBytes = 227 * 1024;
#else
constexpr int kStaticSharedBytes = 48 * 1024;
#endif

// `Quantize` has a static method for each kernel. `row_values` holds each row's tensor scale, or its largest magnitude
// where a block is a whole row. `seeds` asks for stochastic rounding. Either may be nullptr.
template <Partition P, class Scale, Rule kRule, class T>
class Quantize {
  static constexpr bool kTileIsOneBlock = P.block_rows == P.rows && P.block == kTileLength;
  static_assert(kRule != Rule::kMse || (P.run == P.block && P.block_rows == 1));
  static_assert(P.run <= P.block || P.block == 0 || !P.scales_by_block);
  static_assert(P.block_rows == 1 || kTileIsOneBlock || (P.run == P.block && P.rows % P.block_rows == 0));

 public:
  // Quantizes one tile in each CTA. No thread exits early, since threads exchange their largest magnitudes.
  __forceinline__ static void run(const T* x, auto row_values, auto seeds, u8* data, StoredScale<Scale>* scales,
                                  const Matrices& m) {
    const TileOrigin origin = origin_of<P>(m, blockIdx.x);
    const int row = origin.row + threadIdx.x / P.row_threads();
    const int column = origin.column + threadIdx.x % P.row_threads() * P.run;
    const u64 row_index = u64(origin.matrix) * m.rows + smaller(row, m.rows - 1);

    float row_value = 1;
    if constexpr (!kSame<decltype(row_values), decltype(nullptr)>) row_value = row_values[row_index];
    const auto subruns = load_subruns(x, m, origin, row, column);
    static_for<P.run / kSubrun>([&](int i) {
      const int start = column + i * kSubrun;
      const float amax = P.block == 0 ? row_value : block_amax(subruns[i]);
      const auto scale = choose_scale(Scale{}, P.element, kRule, amax, widen(subruns[i]), row_value);
      if (row >= m.rows || start >= m.capacity) return;

      const auto codes = encode(scale, amax, row_value, subruns[i], rounding(seeds, row_index, start));
      // If the offsets are computed before the loop, the compiler puts a run's two stores far apart, which is slower.
      const u64 first_code = codes_offset<P>(m, origin.matrix, row, column);
      store_codes<P.element.bits>(data + first_code + i * kSubrun / 8 * P.element.bits, codes, scale.is_finite);
      if (row % P.block_rows == 0 && (P.block == 0 ? start : start % larger(P.block, 1)) == 0) {
        scales[scale_offset<P>(m, origin.matrix, row, column) + i] = scale.stored;
      }
    });
  }

  // Quantizes one row in each CTA, where a block is a whole row and is contiguous in memory. The CTA reads its row
  // twice, the second time from cache.
  __forceinline__ static void run_rows(const T* x, decltype(nullptr), auto seeds, u8* data, StoredScale<Scale>* scales,
                                       const Matrices& m) {
    const u32 matrix = blockIdx.x / m.rows, row = blockIdx.x % m.rows;
    float amax = 0;
#pragma unroll 4
    for (u32 column = threadIdx.x * P.run; column < m.length; column += P.threads() * P.run) {
      amax = max_or_nan(amax, largest_magnitude(load_along(x, m, matrix, row, column)));
    }
    amax = max_of_block<P.threads()>(amax);
    const auto scale = choose_scale(Scale{}, P.element, kRule, amax, Vector<float, 1>{}, 1.f);
    if (threadIdx.x == 0) scales[blockIdx.x] = scale.stored;
#pragma unroll 2
    for (u32 column = threadIdx.x * P.run; column < m.capacity; column += P.threads() * P.run) {
      const Run values = load_along(x, m, matrix, row, column);
      const auto codes = encode(scale, amax, 1.f, values, rounding(seeds, blockIdx.x, column));
      store_codes<P.element.bits>(data + codes_offset<P>(m, matrix, row, column), codes, scale.is_finite);
    }
  }

  // Makes the first pass for scales that depend on more than one tile. It writes the largest magnitude of each row of
  // each tile to `tile_amax`, which is [batch, tiles along a row, rows]. Blocks that are not finite are left out,
  // unless a block is the whole row. The tiles are taken backwards, so that the second pass starts on what is still in
  // L2.
  __forceinline__ static void find_amax(const T* x, float* tile_amax, const Matrices& m) {
    const TileOrigin origin = origin_of<P>(m, m.tiles - 1 - blockIdx.x);
    const int row = origin.row + threadIdx.x / P.row_threads(), offset = threadIdx.x % P.row_threads() * P.run;
    const auto subruns = load_subruns(x, m, origin, row, origin.column + offset);
    float largest = 0;
    static_for<P.run / kSubrun>([&](int i) {
      const float amax = block_amax(subruns[i]);
      largest = max_or_nan(largest, P.block == 0 || to_bits(amax) < kInfinityBits ? amax : 0);
    });
    largest = max_of_lanes<P.row_threads()>(largest);
    const u64 tile = u64(origin.matrix) * m.length_tiles + origin.column / kTileLength;
    if (offset == 0 && row < m.rows) tile_amax[tile * m.rows + row] = largest;
  }

 private:
  using Run = Vector<T, P.run>;
  // A subrun is the values of a run that share one scale.
  static constexpr int kSubrun = P.block == 0 ? P.run : smaller(P.run, P.block);
  using Subrun = Vector<T, kSubrun>;
  static constexpr int kVector = 16 / sizeof(T);
  using Vector16 = Vector<T, kVector>;

  static ToNearest rounding(decltype(nullptr), u64, u32) { return {}; }
  static Stochastically rounding(const u32* seeds, u64 row, u32 column) {
    return {column, seeds[2 * row], seeds[2 * row + 1]};
  }

  __forceinline__ static auto encode(const auto& scale, float amax, float tensor_scale, const Subrun& values,
                                     auto round) {
    constexpr bool kTakesPairs = kSame<T, bfloat16> && kSame<decltype(round), ToNearest>;
    if constexpr (kTakesPairs && kSame<Scale, float8_e8m0fnu> && P.element.bits < 8) {
      return encode_pairs(P.element, scale.divide, values);
    } else if constexpr (kTakesPairs && kSame<Scale, float8_e4m3fn> && P.element.bits == 4) {
      return encode_by_midpoints(tensor_scale, widen(Scale{u8(larger(scale.stored, 1))}), values);
    } else if constexpr (kSame<Scale, float32> && kSame<decltype(round), ToNearest>) {
      return encode_under_float_scale(P.element, scale, amax, values);
    } else {
      return encode_run(P.element, scale, widen(values), round);
    }
  }

  __forceinline__ static auto load_subruns(const T* x, const Matrices& m, TileOrigin origin, int row, int column) {
    Run run;
    if constexpr (!P.is_transposed) {
      run = load_along(x, m, origin.matrix, row, column);
    } else if constexpr (sizeof(T) * P.rows * kTileLength < kStaticSharedBytes) {
      run = load_across(x, m, origin);
    } else {  // the tile does not fit in shared memory, but each eight rows are still one sector
      const T* from = x + plain_offset<P>(m, origin.matrix, row, column);
      static_for<P.run>([&](int i) { run[i] = row < m.rows && column + i < m.length ? from[u64(m.rows) * i] : T{}; });
    }
    return __builtin_bit_cast(Vector<Subrun, P.run / kSubrun>, run);
  }

  // Loads a run that is contiguous in memory.
  __forceinline__ static Run load_along(const T* x, const Matrices& m, u32 matrix, int row, int column) {
    const T* from = x + plain_offset<P>(m, matrix, row, column);
    const int room = row < m.rows ? m.length - column : 0;
    Vector<Vector16, P.run / kVector> vectors;
    static_for<P.run / kVector>(
        [&](int i) { vectors[i] = load_first<kVector, P.is_aligned>(from + i * kVector, room - i * kVector); });
    return __builtin_bit_cast(Run, vectors);
  }

  // Loads a run of a transposed array. The CTA reads its tile in memory order and transposes it through shared memory.
  // The padding puts the runs of a row, and adjacent columns, in different banks.
  __forceinline__ static Run load_across(const T* x, const Matrices& m, TileOrigin origin) {
    constexpr bool kLoadsMatrices = sizeof(T) == 2 && P.row_threads() == 4;
    struct alignas(16) RunTile {
      T columns[P.run][P.rows + kVector * kLoadsMatrices];
      u8 skew[P.run];
    };
    __shared__ RunTile run_tiles[P.row_threads()];

    constexpr int kColumnVectors = P.rows / kVector, kColumnsAtOnce = P.threads() / kColumnVectors;
    const int first_column = threadIdx.x / kColumnVectors, row = threadIdx.x % kColumnVectors * kVector;
    const T* from = x + plain_offset<P>(m, origin.matrix, origin.row + row, origin.column + first_column);
    Vector<Vector16, P.run / kVector> vectors;
    static_for<P.run / kVector>([&](int i) {
      const bool exists = origin.column + first_column + i * kColumnsAtOnce < m.length;
      vectors[i] = load_first<kVector, P.is_aligned>(from + u64(m.rows) * (i * kColumnsAtOnce),
                                                     exists ? m.rows - origin.row - row : 0);
    });
    __syncwarp();  // without it, ptxas may make a load wait for the registers of an earlier one
    static_for<P.run / kVector>([&](int i) {
      const u32 column = first_column + i * kColumnsAtOnce;
      store_vector(&run_tiles[column / P.run].columns[column % P.run][row], vectors[i]);
    });
    __syncthreads();

    if constexpr (kLoadsMatrices) {
      static_for<P.run / kVector>([&](int i) {
        const auto column = [&](int run, int index) {
          return &run_tiles[run].columns[kVector * i + index][threadIdx.x / 32 * 8];
        };
        vectors[i] = __builtin_bit_cast(Vector16, load_column(column));
      });
      return __builtin_bit_cast(Run, vectors);
    } else {
      Run values;
      const RunTile& run_tile = run_tiles[threadIdx.x % P.row_threads()];
      static_for<P.run>([&](int i) { values[i] = run_tile.columns[i][threadIdx.x / P.row_threads()]; });
      return values;
    }
  }

  // Returns the largest magnitude in the block that `values` belong to.
  __forceinline__ static float block_amax(const Subrun& values) {
    if constexpr (P.block_rows == 1) {
      return max_of_lanes<larger(P.block / P.run, 1)>(largest_magnitude(values));
    } else if constexpr (kTileIsOneBlock) {
      return max_of_block<P.threads()>(largest_magnitude(values));
    } else {  // a block's rows lie in several warps
      __shared__ float of_runs[P.rows][P.row_threads()];
      const u32 row = threadIdx.x / P.row_threads(), block = threadIdx.x % P.row_threads();
      of_runs[row][block] = largest_magnitude(values);
      __syncthreads();
      float amax = 0;
      static_for<P.block_rows>([&](int i) { amax = max_or_nan(amax, of_runs[row - row % P.block_rows + i][block]); });
      return amax;
    }
  }
};

}  // namespace jbs
