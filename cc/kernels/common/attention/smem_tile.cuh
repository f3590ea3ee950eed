// These types hold tiles of queries, keys or values in shared memory as 16-bit floats, and decode rows into them.
#pragma once

#include "common/attention/operands.cuh"
#include "common/ptx/warpgroup.cuh"

namespace jbs::attention {

// An `SmemTile` has rows of 16-bit values, cut into swizzle atoms that are 64 channels (128 bytes) wide.
template <int kRows, int kHeadSize>
struct SmemTile {
  static constexpr int kAtoms = kHeadSize / 64;

  ActivationTile<kRows> atoms[kAtoms];

  // Returns the byte offset of a slice, which is the 16 channels that one MMA takes.
  static constexpr int slice_offset(int slice) { return slice / 4 * sizeof(atoms[0]) + slice % 4 * kSliceBytes; }
  void* vector_at(int row, int index) { return atoms[index / 8].vector_at(row, index % 8); }
};

// `GatheredRows` holds `kRows` rows that a warp has loaded into registers, until `store` decodes them into an
// `SmemTile`. There, a row's terms lie one after another.
//
// A thread has 16 channels of one row in each pass. Eight neighbouring lanes take one swizzle atom of two rows, and so
// store to different banks. A row whose lanes would not divide the warp takes a pass for each of its atoms.
template <class Operand, int kRows, int kHeadSize>
class GatheredRows {
  using Reader = typename Operand::Reader;
  static constexpr int kRowPasses = 512 % kHeadSize == 0 ? 1 : kHeadSize / 64, kRowLanes = kHeadSize / 16 / kRowPasses;
  static constexpr int kPassRows = 32 / kRowLanes, kPasses = kRows / kPassRows * kRowPasses;
  static_assert(kRows % kPassRows == 0);

 public:
  typename Reader::template Run<16> runs[kPasses];
  float row_scales;

  GatheredRows() = default;
  // Starts the loads. Each lane gives one of the warp's row indices in `rows`, and `batch` says which `kRows` of those
  // to take.
  __forceinline__ GatheredRows(const Reader& reader, u32 rows, int batch = 0) : row_scales(reader.row_scale(rows)) {
    static_for<kPasses>([&](int pass) {
      runs[pass] = reader.template load<16>(__shfl_sync(~0u, rows, row(batch, pass)), 16 * run(pass));
    });
    __syncwarp();
  }

  __forceinline__ void store(auto& smem_tile, int warp_row, int batch = 0) const {
    static_for<kPasses>([&](int pass) {
      const float row_scale = Reader::kHasRowScales ? __shfl_sync(~0u, row_scales, row(batch, pass)) : 1;
      static_for<2>([&](int i) {
        const auto terms = in_order(runs[pass], 8 * i, row_scale);
        static_for<Operand::kTerms>([&](int term) {
          store_vector(smem_tile.vector_at(warp_row + row(batch, pass), term * kHeadSize / 8 + 2 * run(pass) + i),
                       terms[term]);
        });
      });
    });
  }

 private:
  static int run(int pass) {
    return pass % kRowPasses * kRowLanes + threadIdx.x % 4 + threadIdx.x / 8 % (kRowLanes / 4) * 4;
  }
  static int row(int batch, int pass) {
    return batch * kRows + pass / kRowPasses * kPassRows + threadIdx.x / 4 % 2 + threadIdx.x % 32 / (2 * kRowLanes) * 2;
  }

  // Returns each term of eight channels, put back from the order in which they decode into their own.
  __forceinline__ static auto in_order(const auto& run, int first, float row_scale) {
    constexpr int kPairStride = Reader::kPairStride;
    Vector<u32, Operand::kTerms> pairs[4];
    static_for<4>([&](int n) {
      const int low = first + first_of_pair<Reader>(n);
      pairs[n] = Operand::pair(run, low, run, low + kPairStride, row_scale);
    });
    Vector<Vector<u32, 4>, Operand::kTerms> terms;
    static_for<4 * Operand::kTerms>([&](int i) {
      const int term = i / 4, n = i % 4, half = 2 * n / kPairStride % 2,
                pair = n / kPairStride * kPairStride + 2 * n % kPairStride;
      terms[term][n] =
          kPairStride == 1 ? pairs[n][term] : halves_of(pairs[pair][term], half, pairs[pair + 1][term], half);
    });
    return terms;
  }
};

// `DecodedRows` are gathered rows that become one 16-bit term each, with all of their scales.
template <class Reader, int kRows, int kHeadSize>
using DecodedRows = GatheredRows<Operand<Reader, typename Reader::Decoded, 1, true>, kRows, kHeadSize>;

}  // namespace jbs::attention
