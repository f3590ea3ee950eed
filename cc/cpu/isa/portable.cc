// This file compiles the kernels for any CPU, on 16-byte vectors that the compiler maps to whatever instructions it
// has. It is the shortest example of what an ISA must define: see kernels/vectors.h and kernels/gemm_int8.h.
#include "cc/cpu/kernels/prelude.h"

namespace jbs::cpu {
namespace {

constexpr int kBytes = 16, kRegisters = 16;
constexpr bool kLooksUpInOneStep = false;
#include "cc/cpu/kernels/vectors.h"

Words LookUp(Words table, Words indices) {
  uint8_t entries[kBytes], bytes[kBytes];
  std::memcpy(entries, &table, kBytes);
  std::memcpy(bytes, &indices, kBytes);
  for (uint8_t& byte : bytes) byte = entries[byte];
  return LoadWords(bytes);
}
Words LoadWidenedBytes(const uint8_t* from) { return Words{from[0], from[1], from[2], from[3]}; }
Words LoadWidenedHalves(const uint8_t* from) {
  uint16_t halves[4];
  std::memcpy(halves, from, sizeof halves);
  return Words{halves[0], halves[1], halves[2], halves[3]};
}
Floats LoadFloat16s(const uint8_t* from) {
  const Words halves = LoadWidenedHalves(from);
  return ByLane<Floats>([&](int lane) { return widen_f16(halves[lane]); });
}

JBS_INLINE Words StartDots(Ints, const Words* weights, const Words* x) {
  using Shorts = int16_t __attribute__((vector_size(kBytes)));
  Shorts pairs{};
  JBS_UNROLL
  for (int i = 0; i < 4; ++i) {
    pairs += (Shorts(weights[i]) & 0xff) * (Shorts(x[i] << 8 & 0xff00ff00) >> 8) +
             (Shorts(weights[i]) >> 8) * (Shorts(x[i]) >> 8);
  }
  return Words(pairs);
}
JBS_INLINE Ints FinishDots(Ints acc, Words pairs) { return acc + (Ints(pairs << 16) >> 16) + (Ints(pairs) >> 16); }

#include "cc/cpu/kernels/all.h"

}  // namespace

const Isa kPortable{"portable", MatmulF32, MatmulInt8, nullptr, Attend, kRowKernels};

}  // namespace jbs::cpu
