// This file simulates MFMA, following sections 7.1.4, 7.1.5 and 7.2 of the manual that simulator.h names. It sums in
// float64 and rounds once, whereas the card rounds more often.
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <stdexcept>

#include "units.h"

namespace simulator {
namespace {

constexpr int kMaxRows = 32, kMaxK = 128;

// A `Place` is where a matrix element lies: its lane, and its index among the *items* in that lane's registers.
struct Place {
  int lane, item;
};

int bits_of(Format format) { return std::array{8, 8, 6, 6, 4, 16, 16, 8}.at(format); }

double minifloat(unsigned code, int exponent_bits, int mantissa_bits) {
  const int bias = (1 << (exponent_bits - 1)) - 1, exponent = code >> mantissa_bits & ((1 << exponent_bits) - 1);
  const int mantissa = code & ((1 << mantissa_bits) - 1);
  double magnitude =
      std::ldexp(mantissa + (exponent > 0) * (1 << mantissa_bits), exponent + !exponent - bias - mantissa_bits);
  if (exponent_bits >= 5 && exponent == 2 * bias + 1) magnitude = mantissa ? NAN : INFINITY;
  if (exponent_bits == 4 && exponent == 15 && mantissa == 7) magnitude = NAN;
  return code >> (exponent_bits + mantissa_bits) ? -magnitude : magnitude;
}

// Returns the table of every code's value, indexed by format and then by code.
const auto& values() {
  static double table[kI8 + 1][1 << 16];
  [[maybe_unused]] static const bool is_filled = [] {
    constexpr int kExponentBits[] = {4, 5, 2, 3, 2, 8, 5};
    for (int format = kFp8; format <= kI8; ++format) {
      const int bits = bits_of(Format(format));
      for (int code = 0; code < 1 << bits; ++code) {
        table[format][code] =
            format == kI8 ? int8_t(code) : minifloat(code, kExponentBits[format], bits - 1 - kExponentBits[format]);
      }
    }
    return true;
  }();
  return table;
}

// Returns the code of one item. Items lie in a lane's registers as one little-endian stream of bits.
unsigned item_of(const void* registers, int item, int bits) {
  const auto* bytes = static_cast<const uint8_t*>(registers) + item * bits / 8;
  const int shift = item * bits % 8;
  return (bytes[0] | (shift + bits > 8 ? bytes[1] << 8 : 0)) >> shift & ((1 << bits) - 1);
}

// Returns the place of A[row, k], which is also that of B[k, row].
Place input_place(const Mfma& m, Format format, int row, int k) {
  if (format == kFp8 || format == kBf8) {
    const int half = m.mma_k / 2;
    return {row + m.size * (k % half / 16), k % 16 + 16 * (k / half)};
  }
  const int k_l = m.mma_k / (kWave / m.size);
  return {row + m.size * (k / k_l), k % k_l};
}

// Returns the place of D[i, j].
Place output_place(const Mfma& m, int i, int j) {
  const int h = 4, m_i = kWave / m.size;
  return {j + m.size * (i / h % m_i), i % h + h * (i / (h * m_i))};
}

// Collects one operand from all lanes into `matrix`, multiplied by its scales.
void gather(const Mfma* const (&lanes)[kWave], Mfma::Operand Mfma::* operand, double (&matrix)[kMaxRows][kMaxK]) {
  const Mfma& m = *lanes[0];
  const Format format = (m.*operand).format;
  const int bits = bits_of(format), op_sel = (m.*operand).op_sel;
  if (op_sel < 0 || op_sel > 3) throw std::runtime_error("OP_SEL picks one of four bytes");
  const double* value_of = values()[format];
  for (int row = 0; row < m.size; ++row) {
    double scale = 1;
    for (int k = 0; k < m.mma_k; ++k) {
      if (m.is_scaled && k % 32 == 0) {
        const int byte = (lanes[row + m.size * (k / 32)]->*operand).scales >> 8 * op_sel & 0xff;
        scale = byte == 0xff ? NAN : std::ldexp(1, byte - 127);
      }
      const Place place = input_place(m, format, row, k);
      matrix[row][k] = scale * value_of[item_of((lanes[place.lane]->*operand).registers, place.item, bits)];
    }
  }
}

}  // namespace

float widened(Format format, unsigned word, int item) {
  return values()[format][item_of(&word, item, bits_of(format))];
}

void multiply(const Mfma* const (&lanes)[kWave]) {
  const Mfma& m = *lanes[0];
  double a[kMaxRows][kMaxK], b[kMaxRows][kMaxK];
  gather(lanes, &Mfma::a, a);
  gather(lanes, &Mfma::b, b);
  for (int i = 0; i < m.size; ++i) {
    for (int j = 0; j < m.size; ++j) {
      double partials[4] = {};
      for (int k = 0; k < m.mma_k; k += 4) {
        for (int n = 0; n < 4; ++n) partials[n] += a[i][k + n] * b[j][k + n];
      }
      const double sum = partials[0] + partials[1] + partials[2] + partials[3];
      const auto [lane, item] = output_place(m, i, j);
      if (m.a.format == kI8) {
        static_cast<int32_t*>(lanes[lane]->acc)[item] += int32_t(sum);
      } else {
        static_cast<float*>(lanes[lane]->acc)[item] += sum;
      }
    }
  }
}

}  // namespace simulator
