// This file simulates `tcgen05.cp` and the block-scaled `tcgen05.mma`, from the bits of their descriptors. The lanes of
// a warp share the work. One MMA sums in float64, and rounds to float32 at its end.
#pragma once

#include "tensor_maps.cuh"

namespace jbs::simulator {

// Returns bits `first` to `last` of `word`, inclusive.
inline u32 field(u64 word, int first, int last) { return word >> first & (2ull << (last - first)) - 1; }

inline double two_to(int exponent) { return __builtin_bit_cast(double, u64(1023 + exponent) << 52); }
inline double not_a_number() { return __builtin_bit_cast(double, ~0ull); }

struct FloatType {
  int exponent_bits, mantissa_bits;

  int bits() const { return 1 + exponent_bits + mantissa_bits; }

  double value(u32 code) const {
    const int exponent = field(code, mantissa_bits, bits() - 2), mantissa = field(code, 0, mantissa_bits - 1);
    const int bias = (1 << (exponent_bits - 1)) - 1;
    double size = (mantissa + (exponent > 0 ? 1 << mantissa_bits : 0)) *
                  two_to((exponent > 0 ? exponent : 1) - bias - mantissa_bits);
    if (exponent_bits == 4 && exponent == 15 && mantissa == 7) size = not_a_number();
    if (exponent_bits == 5 && exponent == 31) size = mantissa ? not_a_number() : two_to(1024);
    return code >> (bits() - 1) & 1 ? -size : size;
  }
};

// A `Matrix` is a K-major matrix in shared memory, decoded from its descriptor.
class Matrix {
 public:
  Matrix(u64 descriptor, int rank)
      : memory_(shared_memory(rank)),
        start_(field(descriptor, 0, 13) << 4),
        leading_(field(descriptor, 16, 29) << 4),
        stride_(field(descriptor, 32, 45) << 4) {
    require(field(descriptor, 46, 48) == 1, "a matrix descriptor's bits 46 to 48 must be 0b001");
    require(!field(descriptor, 14, 15) && !field(descriptor, 30, 31) && !field(descriptor, 49, 60),
            "a matrix descriptor has reserved bits, a base offset or an absolute leading dimension");
    const u32 mode = field(descriptor, 61, 63);
    require(mode % 2 == 0, "a swizzle that K-major matrices do not have");
    row_bytes_ = mode == 0 ? 16 : 256 >> mode / 2;
  }

  // Returns 16-byte vector number `index` of a row. Rows come in groups of eight, `stride_` apart. With no swizzle a
  // row has 16 contiguous bytes, and its next 16 are `leading_` further on.
  const u32* sixteen_bytes(int row, int index) const {
    const u32 address = start_ + row / 8 * stride_ + row % 8 * row_bytes_ + index * (row_bytes_ == 16 ? leading_ : 16);
    require(address >= 1024 && address < (228 << 10), "a matrix lies outside shared memory");
    return reinterpret_cast<const u32*>(memory_ + swizzled(address, row_bytes_));
  }

 private:
  const u8* memory_;
  u32 start_, leading_, stride_, row_bytes_;
};

// Returns the column of `address`, and checks that `count` columns from there are allocated.
inline int columns_at(const Sm& owner, u32 address, int count) {
  const int column = field(address, 0, 15);
  require(column >= owner.first_column && column + count <= owner.first_column + owner.columns,
          "tensor memory that is not allocated");
  return column;
}

// Returns the column of an access that reaches all lanes, and checks its alignment too. The ISA states no alignment for
// columns, so this is the one that CUTLASS keeps.
inline int whole_columns_at(const Sm& owner, u32 address, int count) {
  require(field(address, 16, 31) == 0 && address % 4 == 0, "an address in tensor memory is not aligned");
  return columns_at(owner, address, count);
}

// Returns the SM that has this rank in the `cta_group`.
inline Sm& member(int rank) { return sms[blockIdx.x - own_rank() + rank]; }

// Simulates `tcgen05.cp` with the shape .32x128b.warpx4.
inline void run_copy(const Operation& copy, int group) {
  for (int rank = 0; rank < group; ++rank) {
    const int column = whole_columns_at(member(rank), copy.to, 4);
    const u32* row = Matrix(copy.a, rank).sixteen_bytes(lane(), 0);
    for (int i = 0; i < 16; ++i) member(rank).cells[column + i % 4][i / 4 * 32 + lane()] = row[i % 4];
  }
}

// A `Multiplicand` is one of an MMA's two operands.
struct Multiplicand {
  FloatType type;
  int mma_k, scales_per_row, scale_id;
  bool has_ue8m0_scales, is_negated;
  u64 descriptor;
  u32 scales;

  // Reads row `row` from the shared memory of CTA `rank`, times the scales that `reader` has for row `scale_row`.
  __noinline__ void read(double (&values)[64], int rank, int row, const Sm& reader, int scale_row) const {
    const Matrix matrix(descriptor, rank);
    const u32* copies = &reader.cells[whole_columns_at(reader, scales, scale_row / 32 + 1) + scale_row / 32][0];
    const u32 word = copies[scale_row % 32];
    for (int quarter = 1; quarter < 4; ++quarter) {
      require(copies[32 * quarter + scale_row % 32] == word, "scales differ between quarters of the lanes");
    }
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const u32* words = matrix.sixteen_bytes(row, half);
      const u32 stream[5] = {words[0], words[1], words[2], words[3]};
#pragma unroll 1
      for (int i = 0; i < mma_k / 2; ++i) {
        const int bit = i * type.bits(), k = half * mma_k / 2 + i;
        const u32 code =
            field(stream[bit / 32] | u64(stream[bit / 32 + 1]) << 32, bit % 32, bit % 32 + type.bits() - 1);
        const double scaled = type.value(code) * scale(word >> 8 * (scale_id + k * scales_per_row / mma_k) & 0xff);
        values[k] = is_negated ? -scaled : scaled;
      }
    }
  }

 private:
  double scale(u32 byte) const {
    if (has_ue8m0_scales) return byte == 0xff ? not_a_number() : two_to(int(byte) - 127);
    require(byte < 0x80, "a UE4M3 scale has its top bit set");
    return FloatType{4, 3}.value(byte);
  }
};

// Decodes operand A or B from an MMA's instruction descriptor.
inline Multiplicand multiplicand(const Operation& mma, bool is_b) {
  const u32 word = mma.instruction, code = is_b ? field(word, 10, 12) : field(word, 7, 9);
  Multiplicand operand{.type = {2, 1},
                       .mma_k = mma.kind == Operation::kMxf8f6f4 ? 32 : 64,
                       .scales_per_row = mma.kind == Operation::kMxf8f6f4 ? 1
                                         : mma.kind == Operation::kMxf4   ? 2
                                                                          : 4,
                       .scale_id = int(is_b ? field(word, 4, 5) : field(word, 29, 30)),
                       .has_ue8m0_scales = field(word, 23, 23) == 1,
                       .is_negated = field(word, 13 + is_b, 13 + is_b) == 1,
                       .descriptor = is_b ? mma.b : mma.a,
                       .scales = is_b ? mma.b_scales : mma.a_scales};
  if (mma.kind == Operation::kMxf8f6f4) {
    constexpr FloatType kTypes[8] = {{4, 3}, {5, 2}, {}, {2, 3}, {3, 2}, {2, 1}};
    operand.type = kTypes[code];
  }
  require(mma.kind == Operation::kMxf8f6f4 ? operand.type.exponent_bits > 0 : code == 1, "no such element type");
  require(operand.has_ue8m0_scales || mma.kind == Operation::kMxf4nvf4Block16, "this kind takes only UE8M0 scales");
  require(operand.scale_id % operand.scales_per_row == 0, "a scale factor ID is not aligned");
  return operand;
}

// Simulates one MMA. Each SM has 128 rows of A and of the accumulators, and an equal share of the rows of B.
__noinline__ inline void run_mma(const Operation& mma, int group) {
  const u32 word = mma.instruction;
  require(!field(word, 0, 3) && !field(word, 6, 6) && !field(word, 15, 16) && !field(word, 24, 26) && word >> 31 == 0,
          "an instruction descriptor has reserved bits, or is sparse, transposed or 96 deep");
  const int m = field(word, 27, 28) << 7, n = field(word, 17, 22) << 3;
  require(m == 128 * group && n > 0 && n <= 256 && n % (8 * group) == 0, "no such shape of MMA");
  const Multiplicand a = multiplicand(mma, false), b = multiplicand(mma, true);
  for (int rank = 0; rank < group; ++rank) {
    Sm& owner = member(rank);
    const int first = whole_columns_at(owner, mma.to, n);
    for (int row = lane(); row < n; row += 32) b.read(sm().b[row], row / (n / group), row % (n / group), owner, row);
    __syncwarp();
    for (int row = lane(); row < kLanes; row += 32) {
      double values[64];
      a.read(values, rank, row, owner, row);
#pragma unroll 1
      for (int column = 0; column < n; ++column) {
        u32& cell = owner.cells[first + column][row];
        const double* other = sm().b[column];
        double partials[4] = {mma.accumulates ? __builtin_bit_cast(float, cell) : 0};
        for (int k = 0; k < a.mma_k; k += 4) {
          partials[0] += values[k] * other[k];
          partials[1] += values[k + 1] * other[k + 1];
          partials[2] += values[k + 2] * other[k + 2];
          partials[3] += values[k + 3] * other[k + 3];
        }
        cell = __builtin_bit_cast(u32, float(partials[0] + partials[1] + partials[2] + partials[3]));
      }
    }
    __syncwarp();
  }
}

}  // namespace jbs::simulator
