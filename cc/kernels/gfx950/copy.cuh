// The copy from global memory to LDS that passes by the registers.
#pragma once

#include "common/util/bits.cuh"

namespace jbs::gfx950 {

// Only starts it. The whole wave gives one `to`, and lane l writes at `to + l * kBytes`.
//
// It is assembly because the compiler, given its built-in, waits for every copy in flight before any read of LDS.
// M0 holds the destination, and needs one wait state after it is written.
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
