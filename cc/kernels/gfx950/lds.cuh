// This header defines tiles in LDS, the block's shared memory, and the asynchronous copies that fill them. A vector is
// the bytes that one lane copies at once: 16, or 4 if a tile's rows are not a multiple of 16 bytes.
#pragma once

#include "common/util/vector.cuh"
#include "gfx950/copy.cuh"
#include "gfx950/instructions.cuh"

namespace jbs::gfx950 {

// A copy cannot skip a lane or fill it with zeros, so a lane that is out of bounds reads from here.
alignas(16) __device__ const u32 kZeros[4] = {};

// A `Matrix` is a row-major array in global memory. `row_bytes` must be a whole number of the tile's vectors.
struct Matrix {
  const void* data;
  int row_bytes;
};

// A `Window` selects the part of a `Matrix` that a tile holds.
struct Window {
  u64 first_row;
  int rows;               // the rows that exist; the last is repeated to fill the tile
  int k_tile;             // the position along the rows, in tiles
  bool is_blank = false;  // whether to fill the tile with zeros instead
};

// An `LdsTile` is row-major, with each row's 16-byte vectors XOR-swizzled so that the same vector of 16 consecutive
// rows covers all 64 banks. Rows of FP6 codes and rows of scales are not swizzled.
template <int kRows, int kRowBytes>
class alignas(16) LdsTile {
  static constexpr int kVectorBytes = kRowBytes % 16 == 0 ? 16 : 4, kRowVectors = kRowBytes / kVectorBytes;
  static constexpr bool kIsSwizzled = kVectorBytes == 16 && (kRowVectors & (kRowVectors - 1)) == 0;
  static constexpr int kChunks = ceil_div(kRows * kRowVectors, kLanes);  // a chunk is what one wave copies at once

 public:
  // Returns the number of copies that each wave starts in `fetch`. Every wave starts the same number, repeating a chunk
  // if need be, so that one count tells any wave which copies have landed.
  static constexpr int copies(int waves) { return ceil_div(kChunks, waves); }

  // Starts copying a window into the tile. A copy fills LDS in lane order, so the swizzle is applied to the source
  // addresses.
  template <int kWaves>
  __forceinline__ void fetch(Matrix matrix, Window window) {
    const u8* corner = static_cast<const u8*>(matrix.data) + window.first_row * matrix.row_bytes;
    static_for<copies(kWaves)>([&](int copy) {
      const u32 chunk = u32(copy * kWaves + wave()) % kChunks, slot = chunk * kLanes + lane(), row = slot / kRowVectors;
      const int byte = window.k_tile * kRowBytes + swizzled(row, slot % kRowVectors) * kVectorBytes;
      const void* from = corner + u64(smaller(row, window.rows - 1)) * u32(matrix.row_bytes) + byte;
      copy_to_lds<kVectorBytes>(bytes_ + chunk * kLanes * kVectorBytes,
                                window.is_blank || byte >= matrix.row_bytes ? kZeros : from);
    });
  }

  // Returns `kBytes` of a row from `byte` on, which must be a multiple of `kBytes`.
  template <int kBytes>
  __forceinline__ Vector<u32, kBytes / 4> read(u32 row, u32 byte) const {
    using Access = Vector<u8, access_bytes(kBytes)>;
    Vector<Access, kBytes / sizeof(Access)> accesses;
    static_for<kBytes / sizeof(Access)>(
        [&](int i) { accesses[i] = load_vector<Access>(bytes_ + offset(row, byte + i * sizeof(Access))); });
    return __builtin_bit_cast(Vector<u32, kBytes / 4>, accesses);
  }
  __forceinline__ Dwordx4 read_vector(u32 row, u32 index) const {
    return __builtin_bit_cast(Dwordx4, read<16>(row, 16 * index));
  }

  // Returns vectors `first` and `first + apart` of a row, which is how an MFMA takes 8-bit codes.
  __forceinline__ Codes read_codes(u32 row, u32 first, u32 apart) const {
    return __builtin_shufflevector(read_vector(row, first), read_vector(row, first + apart), 0, 1, 2, 3, 4, 5, 6, 7);
  }

  // Stores bytes that must lie within one of the row's vectors.
  __forceinline__ void write(u32 row, u32 byte, auto vector) { store_vector(bytes_ + offset(row, byte), vector); }

 private:
  static u32 swizzled(u32 row, u32 vector) {
    return kIsSwizzled ? vector ^ row / larger(16 / kRowVectors, 1) % smaller(kRowVectors, 16) : vector;
  }
  static u32 offset(u32 row, u32 byte) {
    return row * kRowBytes + swizzled(row, byte / kVectorBytes) * kVectorBytes + byte % kVectorBytes;
  }

  u8 bytes_[kChunks * kLanes * kVectorBytes];
};

}  // namespace jbs::gfx950
