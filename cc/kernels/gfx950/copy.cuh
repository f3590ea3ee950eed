// This header wraps `global_load_lds`, the asynchronous copy from global memory to LDS that bypasses the registers.
#pragma once

#include "common/util/bits.cuh"

namespace jbs::gfx950 {

// Starts a copy, which `barrier` later waits for. Every lane of the wave must pass the same `to`, and lane l writes at
// `to + l * kBytes`.
//
// The instruction is inline assembly because, with the built-in, the compiler waits for every copy in flight before any
// read of LDS. Register M0 holds the destination, and needs one wait state after it is written.
template <int kBytes>
__forceinline__ void copy_to_lds(void* to, const void* from) {
  static_assert(kBytes == 4 || kBytes == 16);
  const u32 lds = __builtin_amdgcn_readfirstlane(__builtin_bit_cast(u32, (__attribute__((address_space(3))) void*)to));
#define JBS_COPY(instruction) \
  asm volatile("s_mov_b32 m0, %1\ns_nop 0\n" instruction " %0, off" ::"v"(from), "s"(lds) : "m0", "memory")
  if constexpr (kBytes == 4) JBS_COPY("global_load_lds_dword");
  if constexpr (kBytes == 16) JBS_COPY("global_load_lds_dwordx4");
#undef JBS_COPY
}

}  // namespace jbs::gfx950
