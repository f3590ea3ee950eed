// This file compiles the kernels for AVX-512. Three more ISAs share them, and each adds one matmul: int8 on VNNI,
// bfloat16 on AVX512-BF16, and bfloat16 on AMX.
#ifdef __x86_64__
#include <immintrin.h>

#include "cc/cpu/amx.h"
#include "cc/cpu/kernels/prelude.h"

namespace jbs::cpu {
namespace {

JBS_BEGIN_TARGET("avx2,fma,bmi2,avx512f,avx512bw,avx512dq,avx512vl")
constexpr int kBytes = 64, kRegisters = 32;
constexpr bool kLooksUpInOneStep = true;
#include "cc/cpu/kernels/vectors.h"

Words LookUp(Words table, Words indices) { return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(indices))); }
Words LoadWidenedBytes(const uint8_t* from) { return Words(_mm512_maskz_cvtepu8_epi32(0xffff, _mm_loadu_epi8(from))); }
Words LoadWidenedHalves(const uint8_t* from) {
  return Words(_mm512_maskz_cvtepu16_epi32(0xffff, _mm256_loadu_epi8(from)));
}
Floats LoadFloat16s(const uint8_t* from) { return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_epi8(from)); }

// Each 16-bit sum takes eight products of a weight up to 30 and a signed byte, so it cannot overflow.
JBS_INLINE Words StartDots(Ints, const Words* weights, const Words* x) {
  __m512i pairs{};
  JBS_UNROLL
  for (int i = 0; i < 4; ++i) pairs = _mm512_add_epi16(pairs, _mm512_maddubs_epi16(__m512i(weights[i]), __m512i(x[i])));
  return Words(pairs);
}
JBS_INLINE Ints FinishDots(Ints acc, Words pairs) {
  return acc + Ints(_mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi16(1)));
}

// This decoder replaces the one in decoders.h. One register holds all 16 E2M1 values, and the permute reads only the
// low four bits of each index, so the codes need no masking.
#define JBS_HAS_OWN_FP4_DECODER
struct Fp4Decoder {
  static constexpr int kBits = 4;
  static constexpr float kGain = 1;
  static constexpr bool kIsInteger = false;

  JBS_INLINE Words Quartet(const uint8_t* codes, int quartet, Words) const {
    return LoadWords(codes + quartet / 2 * kPlaneBytes) >> 4 * (quartet % 2);
  }
  JBS_INLINE Floats Value(Words quartet, int byte) const {
    const Floats values = {0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6};
    return _mm512_maskz_permutexvar_ps(0xffff, __m512i(quartet >> 8 * byte), values);
  }
};

#include "cc/cpu/kernels/all.h"

// Packs `values[0]` and `values[1]` into the two halves of each word, as bfloat16. It truncates, which loses nothing of
// what `ScaledValue` gives for bfloat16, unless that is subnormal.
JBS_INLINE Words JoinBfloat16(const Floats* values) {
  const __m512i high_halves = __m512i(Repeated(0x0302, 0x0706, 0x0b0a, 0x0f0e));
  return Words(_mm512_mask_shuffle_epi8(__m512i(values[1]), 0x3333333333333333, __m512i(values[0]), high_halves));
}

#ifdef JBS_HAS_AMX
// Returns the even (side 0) or odd (side 1) lanes of two consecutive vectors.
JBS_INLINE Words OneSide(Words low, Words high, int side) {
  const Words even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  return Words(_mm512_permutex2var_epi32(__m512i(low), __m512i(even + side), __m512i(high)));
}

// Loads eight floats into the even lanes, and zeroes the odd ones.
JBS_INLINE Floats LoadToFirstSide(const float* from) {
  return Floats(_mm512_maskz_cvtepu32_epi64(0xff, _mm256_loadu_epi8(from)));
}

#include "cc/cpu/kernels/gemm_amx.h"
#endif
JBS_END_TARGET

JBS_BEGIN_TARGET("avx2,fma,bmi2,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
namespace vnni {

JBS_INLINE Words StartDots(Ints acc, const Words* weights, const Words* x) {
  JBS_UNROLL
  for (int i = 0; i < 4; ++i) acc = Ints(_mm512_dpbusd_epi32(__m512i(acc), __m512i(weights[i]), __m512i(x[i])));
  return Words(acc);
}
JBS_INLINE Ints FinishDots(Ints, Words started) { return Ints(started); }

#include "cc/cpu/kernels/gemm_int8.h"

}  // namespace vnni
JBS_END_TARGET

JBS_BEGIN_TARGET("avx2,fma,bmi2,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")
namespace bf16 {

// This `Step` of gemm_panels.h multiplies two bfloat16 values of K in each lane.
struct Step {
  using Tile = Bf16Tile;
  static constexpr int kStepK = 2;

  JBS_INLINE static Words Join(const Floats* values) { return JoinBfloat16(values); }
  JBS_INLINE static Floats MultiplyAdd(Words a, Words b, Floats acc) {
    return _mm512_dpbf16_ps(acc, __m512bh(a), __m512bh(b));
  }
};

#include "cc/cpu/kernels/gemm_panels.h"

void MatmulBf16(const MicrokernelArgs& args) { GemmPanels<Step>(args); }

}  // namespace bf16
JBS_END_TARGET

}  // namespace

const Isa kAvx512{"avx512", MatmulF32, MatmulInt8, nullptr, Attend, kRowKernels};
const Isa kAvx512Vnni{"avx512_vnni", MatmulF32, vnni::MatmulInt8, nullptr, Attend, kRowKernels};
const Isa kAvx512Bf16{"avx512_bf16", MatmulF32, vnni::MatmulInt8, bf16::MatmulBf16, Attend, kRowKernels};
#ifdef JBS_HAS_AMX
const Isa kAmx{"amx", MatmulF32, vnni::MatmulInt8, GemmAmx, Attend, kRowKernels, true};
#endif

}  // namespace jbs::cpu
#endif
