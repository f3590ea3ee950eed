// Tiles in LDS, the block's shared memory.
#pragma once

#include "common/util/vector.cuh"
#include "gfx950/copy.cuh"
#include "gfx950/instructions.cuh"

namespace jbs::gfx950 {

// A copy cannot leave a lane's place blank, so what lies outside an array is read from here.
alignas(16) __device__ const u32 kZeros[4] = {};

// Rows in global memory. Each is a whole number of the pieces in which a tile takes them.
struct Matrix {
  const void* data;
  int row_bytes;
};

// The part of a matrix that a tile holds.
struct Window {
  u64 first_row;
  int rows;    // the last is repeated to fill the tile
  int k_tile;  // along the rows, in tiles
  bool is_blank = false;
};

// Row by row, but with each row's 16-byte pieces swapped about, so that the same piece of 16 rows covers all 64 banks.
// Rows of FP6 and of scales are left in order.
template <int kRows, int kRowBytes>
class alignas(16) LdsTile {
  static constexpr int kVectorBytes = kRowBytes % 16 == 0 ? 16 : 4, kRowVectors = kRowBytes / kVectorBytes;
  static constexpr bool kIsSwizzled = kVectorBytes == 16 && (kRowVectors & (kRowVectors - 1)) == 0;
  static constexpr int kChunks = ceil_div(kRows * kRowVectors, kLanes);  // that a wave copies at once

 public:
  // That each wave starts in `fetch`. All start as many, so that one count tells any of them which have landed.
  static constexpr int copies(int waves) { return ceil_div(kChunks, waves); }

  // A copy fills LDS in the order of its lanes, so it is the addresses that they read which are swizzled.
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

  // `kBytes` from `byte` on, which is a multiple of them.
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

  // Two pieces, as an MFMA takes 8-bit codes.
  __forceinline__ Codes read_codes(u32 row, u32 first, u32 apart) const {
    return __builtin_shufflevector(read_vector(row, first), read_vector(row, first + apart), 0, 1, 2, 3, 4, 5, 6, 7);
  }

  // Within one piece.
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
