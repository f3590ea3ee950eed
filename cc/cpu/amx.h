// This header wraps Intel's Advanced Matrix Extensions (AMX). AMX has eight tile registers, and each is configured here
// as 16 rows of 16 32-bit words.
//
// The instructions are inline assembly, because GCC's intrinsics do not tell the optimizer which memory they read.
#pragma once

// A compiler with these headers comes with an assembler that knows the instructions.
#if defined(__x86_64__) && defined(__linux__) && (__has_include(<amxbf16intrin.h>) || __has_include(<amxintrin.h>))
#define JBS_HAS_AMX

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>

namespace jbs::cpu {

// An `AmxUnit` configures the thread's tile registers, and releases them when it is destroyed. Other libraries
// configure them differently on the same threads, so each task must hold its own.
class AmxUnit {
 public:
  // Asks Linux to let this process use AMX. Returns false if Linux refuses, or if the CPU lacks AMX-BF16.
  static bool Request() {
    constexpr unsigned kBfloat16AndTiles = 1 << 22 | 1 << 24;
    constexpr long kRequestPermission = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM, which old headers lack
    unsigned a, b, c, features;
    return __get_cpuid_count(7, 0, &a, &b, &c, &features) && (features & kBfloat16AndTiles) == kBfloat16AndTiles &&
           syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  }

  AmxUnit() {
    struct alignas(64) Shapes {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Shapes kShapes;
    asm volatile("ldtilecfg %0" ::"m"(kShapes));
  }
  AmxUnit(const AmxUnit&) = delete;
  ~AmxUnit() { asm volatile("tilerelease"); }

  template <int kTo>
  void Load(const void* from, int64_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTo) : "memory");
  }
  // Loads a tile with the hint that it is read only once, so that it does not evict the rest of L1.
  template <int kTo>
  void Stream(const void* from, int64_t stride) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTo) : "memory");
  }
  template <int kFrom>
  void Store(void* to, int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(kFrom) : "memory");
  }
  // Computes `acc[i][j] += dot(a[i][k], b[k][j])` over k, on the tile registers with those numbers. A word of `acc` is
  // a float, and a word of `a` or `b` is two bfloat16 values. Subnormals count as zero.
  template <int kAcc, int kA, int kB>
  void MultiplyAdd() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kAcc), "i"(kA), "i"(kB));
  }
};

}  // namespace jbs::cpu
#endif
