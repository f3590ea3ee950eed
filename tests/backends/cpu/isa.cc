// Holds each ISA of this CPU to the portable one, which the contract suite holds to float64. It needs no Python, so
// it can be built for another architecture and run in an emulator.
#include <cmath>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include "cc/cpu/attention.h"
#include "cc/cpu/matmul.h"
#include "cc/cpu/quantize.h"

namespace jbs::cpu {
namespace {

struct Format {
  const char* name;
  Encoding element;
  ScaleType scale;
  int block;
  bool has_zero_points = false;
};

constexpr Encoding kE2m1{4, 1, 0, 2, 0x400000, false};
constexpr Format kFormats[] = {
    {"mxfp4", kE2m1, ScaleType::kE8m0, 32},
    {"nvfp4", kE2m1, ScaleType::kE4m3, 16},
    {"mxfp6_e3m2", {6, 2, -2, 4, 0x600000, false}, ScaleType::kE8m0, 32},
    {"mxfp8_e5m2", {8, 2, -14, 15, 0x600000, false}, ScaleType::kE8m0, 32},
    {"mxint8", {8, 6, 0, 0, 0x7e0000, true}, ScaleType::kE8m0, 32},
    {"fp8_1x128", kE4m3, ScaleType::kFloat32, 128},
};
// The matmul reads only the width of these codes.
constexpr Encoding kInt4{4, 0, 0, 2, 0x600000, true}, kInt8{8, 0, 0, 6, 0x7e0000, true};
constexpr Format kIntegerFormats[] = {
    {"int4_g32", kInt4, ScaleType::kFloat16, 32},         {"int4_g128", kInt4, ScaleType::kBfloat16, 128},
    {"uint4_g32", kInt4, ScaleType::kBfloat16, 32, true}, {"uint4_g64", kInt4, ScaleType::kFloat16, 64, true},
    {"int8_g32", kInt8, ScaleType::kFloat16, 32},
};

std::mt19937 random_bits;
int cases, failures;

template <class T>
std::vector<T> Drawn(int64_t count, auto distribution) {
  std::vector<T> values(count);
  for (T& value : values) value = distribution(random_bits);
  return values;
}
std::vector<float> Normal(int64_t count) { return Drawn<float>(count, std::normal_distribution<float>()); }
std::vector<u8> Bytes(int64_t count, int least = 0, int most = 255) {
  return Drawn<u8>(count, std::uniform_int_distribution(least, most));
}

// Returns one tile's scales, which are finite and of similar sizes.
std::vector<u8> ScaleBytes(const WeightFormat& weight) {
  if (weight.scale_type == ScaleType::kE4m3) return Bytes(weight.scale_bytes(), 1, 126);
  if (!weight.is_integer()) return Bytes(weight.scale_bytes(), 240, 243);
  std::vector<u8> bytes = Bytes(weight.scale_bytes());
  for (size_t high = 1; high < bytes.size(); high += 2) bytes[high] = (bytes[high] & 0x81) | 0x3e;
  return bytes;
}

// ISAs may differ by `tolerance` of the largest result.
void Compare(const std::string& name, double tolerance, auto run) {
  SetIsa("portable");
  const auto expected = run();
  double largest = 0;
  for (const auto value : expected) largest = std::fmax(largest, std::fabs(value));
  for (const Isa* isa : SupportedIsas()) {
    SetIsa(isa->name);
    const auto result = run();
    size_t wrong = largest == 0;
    for (size_t i = 0; i < result.size(); ++i) wrong += !(std::fabs(result[i] - expected[i]) <= tolerance * largest);
    if (++cases; wrong != 0) ++failures, std::printf("%s on %s: %zu wrong\n", name.c_str(), isa->name, wrong);
  }
}

void CheckMatmul(const Format& format, int m, const std::string& x_type) {
  const bool is_integer = x_type == "mxint8", is_narrow = x_type == "bfloat16";
  constexpr int kN = 70, kKTiles = 11, kK = kKTiles * kTileK - 32;
  const bool has_floats = format.scale == ScaleType::kFloat32;
  const WeightFormat weight{format.element,         format.scale,          has_floats ? 6 : 0, 2,
                            format.block >= kTileK, format.has_zero_points};
  std::vector<u8> tiles;
  for (int tile = 0; tile < 2 * kKTiles; ++tile) {
    const int zero_points = weight.tile_bytes() - weight.code_bytes() - weight.scale_bytes();
    for (const auto& bytes : {Bytes(weight.code_bytes()), ScaleBytes(weight), Bytes(zero_points)}) {
      tiles.insert(tiles.end(), bytes.begin(), bytes.end());
    }
  }
  const auto x = Normal(m * kK), float_scales = Normal(kN * 6), row_scales = Normal(2 * kTileN);
  const auto codes = Bytes(m * kK), x_scales = Bytes(m * kK / 32, 125, 128);
  std::vector<u16> narrow;
  for (const float value : x) narrow.push_back(to_bits(value) >> 16);
  const void* plain = is_narrow ? static_cast<const void*>(narrow.data()) : x.data();
  const int32_t bounds[] = {0, m}, first_matrix = 0, span[] = {0, kKTiles};

  Compare(x_type + " x " + format.name, 1e-5, [&] {
    std::vector<float> out(m * kN);
    Matmul matmul{&ActiveIsa(),
                  1,
                  1,
                  1,
                  m,
                  kK,
                  kN,
                  kKTiles,
                  false,
                  weight,
                  is_integer ? codes.data() : plain,
                  is_narrow ? Dtype::kBfloat16 : Dtype::kFloat32,
                  is_integer ? x_scales.data() : nullptr,
                  tiles.data(),
                  float_scales.data(),
                  row_scales.data(),
                  nullptr,
                  bounds,
                  &first_matrix,
                  span,
                  out.data()};
    std::vector<u8> packed(matmul.packed_bytes());
    std::vector<RowInfo> row_info(m);
    matmul.packed = packed.data(), matmul.row_info = row_info.data();
    for (int row = 0; row < m; ++row) matmul.Pack(row);
    for (const RowBlock& block : matmul.Blocks()) matmul.Run(block, 0), matmul.Run(block, 1);
    return out;
  });
}

void CheckMatmuls(const Format& format) {
  for (const int m : {1, 2, 17}) {
    CheckMatmul(format, m, "float32");
    CheckMatmul(format, m, "bfloat16");
    if (format.element.bits == 4) CheckMatmul(format, m, "mxint8");
  }
}

// Quantizes keys, and attends to them.
void CheckRows(const Format& format) {
  constexpr int kRows = 150, kLength = 72, kHeads = 6, kQueries = 5;
  std::vector<float> plain = Normal(kRows * kLength), tensor_scales(kRows, 0.003f),
                     query = Normal(kQueries * kHeads * kLength);
  QuantizeProblem problem{format.element, format.scale, format.block, 1,       Dtype::kFloat32,     1, kRows, kLength,
                          false,          plain.data(), nullptr,      nullptr, tensor_scales.data()};
  std::vector<u8> data(kRows * problem.row_bytes()), scales(4 * kRows * problem.blocks());
  problem.data = data.data(), problem.scales = scales.data();
  const auto seeds = Drawn<u32>(2 * kRows, std::uniform_int_distribution<u32>());
  for (const u32* given : {seeds.data(), static_cast<const u32*>(nullptr)}) {
    Compare(std::string("quantize to ") + format.name, 0, [&] {
      for (int64_t task = 0; task < problem.tasks(); ++task) problem.Quantize(task, 0, given);
      std::vector<u8> both = data;
      return both.insert(both.end(), scales.begin(), scales.end()), both;
    });
  }
  Compare(std::string("dequantize ") + format.name, 0, [&, back = problem]() mutable {
    std::vector<u16> out(plain.size());
    back.plain = out.data(), back.dtype = Dtype::kBfloat16;
    for (int64_t task = 0; task < back.tasks(); ++task) back.Dequantize(task, 2.f);  // some values saturate
    return out;
  });

  std::vector<int32_t> pages(kRows), slots(kRows), starts(kQueries, 3), ends(kQueries, kRows - 1);
  for (int key = 0; key < kRows; ++key) slots[key] = key;
  const Rows rows = problem.packed_rows();
  Compare(std::string("attention on ") + format.name, 1e-5, [&] {
    std::vector<float> out(query.size()), log_sum_exp(kQueries * kHeads);
    const Attention a{1,
                      kQueries,
                      kHeads,
                      kRows,
                      1,
                      kLength,
                      kLength,
                      false,
                      0.1f,
                      0,
                      false,
                      query.data(),
                      rows,
                      rows,
                      kRows,
                      true,
                      pages.data(),
                      slots.data(),
                      starts.data(),
                      ends.data(),
                      {},
                      {},
                      {},
                      nullptr,
                      nullptr,
                      out.data(),
                      log_sum_exp.data()};
    for (int64_t task = 0; task < a.tasks(); ++task) ActiveIsa().attend(a, task);
    return out;
  });
}

}  // namespace
}  // namespace jbs::cpu

int main() {
  using namespace jbs::cpu;
  for (const Format& format : kFormats) CheckMatmuls(format), CheckRows(format);
  for (const Format& format : kIntegerFormats) CheckMatmuls(format);
  for (const Isa* isa : SupportedIsas()) std::printf("%s ", isa->name);
  std::printf("\n%d of %d cases failed\n", failures, cases);
  return failures != 0;
}
