// This file compiles the kernels for AVX2, with FMA, BMI2 and F16C.
#ifdef __x86_64__
#include <immintrin.h>

#include "cc/cpu/kernels/prelude.h"

namespace jbs::cpu {
namespace {

JBS_BEGIN_TARGET("avx2,fma,bmi2,f16c")
constexpr int kBytes = 32, kRegisters = 16;
constexpr bool kLooksUpInOneStep = true;
#include "cc/cpu/kernels/vectors.h"

Words LookUp(Words table, Words indices) { return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(indices))); }
Words LoadWidenedBytes(const uint8_t* from) { return Words(_mm256_cvtepu8_epi32(_mm_loadu_si64(from))); }
Words LoadWidenedHalves(const uint8_t* from) {
  return Words(_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}
Floats LoadFloat16s(const uint8_t* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

// Each 16-bit sum takes eight products of a weight up to 30 and a signed byte, so it cannot overflow.
JBS_INLINE Words StartDots(Ints, const Words* weights, const Words* x) {
  __m256i pairs{};
  JBS_UNROLL
  for (int i = 0; i < 4; ++i) pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(__m256i(weights[i]), __m256i(x[i])));
  return Words(pairs);
}
JBS_INLINE Ints FinishDots(Ints acc, Words pairs) {
  return acc + Ints(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
}

#include "cc/cpu/kernels/all.h"
JBS_END_TARGET

}  // namespace

const Isa kAvx2{"avx2", MatmulF32, MatmulInt8, nullptr, Attend, kRowKernels};

}  // namespace jbs::cpu
#endif
