// This file compiles the kernels for 64-bit Arm's NEON, and the int8 kernels again for its dot-product extension.
#ifdef __aarch64__
#include <arm_neon.h>

#include "cc/cpu/kernels/prelude.h"

namespace jbs::cpu {
namespace {

constexpr int kBytes = 16, kRegisters = 32;
constexpr bool kLooksUpInOneStep = true;
#include "cc/cpu/kernels/vectors.h"

Words LookUp(Words table, Words indices) { return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices))); }
Words LoadWidenedBytes(const uint8_t* from) {
  uint32_t word;
  std::memcpy(&word, from, sizeof word);
  return Words(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(word)))));
}
Words LoadWidenedHalves(const uint8_t* from) { return Words(vmovl_u16(vreinterpret_u16_u8(vld1_u8(from)))); }
Floats LoadFloat16s(const uint8_t* from) { return Floats(vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)))); }

// Each 16-bit sum takes eight products of a weight up to 30 and a signed byte, so it cannot overflow.
JBS_INLINE Words StartDots(Ints, const Words* weights, const Words* x) {
  int16x8_t low{}, high{};
  JBS_UNROLL
  for (int i = 0; i < 4; ++i) {
    low = vmlal_s8(low, vget_low_s8(int8x16_t(weights[i])), vget_low_s8(int8x16_t(x[i])));
    high = vmlal_high_s8(high, int8x16_t(weights[i]), int8x16_t(x[i]));
  }
  return Words(vpaddq_s16(low, high));
}
JBS_INLINE Ints FinishDots(Ints acc, Words pairs) { return Ints(vpadalq_s16(int32x4_t(acc), int16x8_t(pairs))); }

#include "cc/cpu/kernels/all.h"

#ifdef __clang__
JBS_BEGIN_TARGET("dotprod")
#else
JBS_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
namespace dot {

JBS_INLINE Words StartDots(Ints acc, const Words* weights, const Words* x) {
  JBS_UNROLL
  for (int i = 0; i < 4; ++i) acc = Ints(vdotq_s32(int32x4_t(acc), int8x16_t(weights[i]), int8x16_t(x[i])));
  return Words(acc);
}
JBS_INLINE Ints FinishDots(Ints, Words started) { return Ints(started); }

#include "cc/cpu/kernels/gemm_int8.h"

}  // namespace dot
JBS_END_TARGET

}  // namespace

const Isa kNeon{"neon", MatmulF32, MatmulInt8, nullptr, Attend, kRowKernels};
const Isa kNeonDot{"neon_dot", MatmulF32, dot::MatmulInt8, nullptr, Attend, kRowKernels};

}  // namespace jbs::cpu
#endif
