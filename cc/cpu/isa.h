// The kernels for each level of a CPU's instruction set, of which one is chosen at run time.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "cc/cpu/rows.h"

namespace jbs::cpu {

struct Attention;
struct MicrokernelArgs;

struct Isa {
  const char* name;
  void (*matmul_f32)(const MicrokernelArgs&);
  void (*matmul_int8)(const MicrokernelArgs&);
  void (*matmul_bf16)(const MicrokernelArgs&);  // null without such an instruction
  void (*attend)(const Attention&, int64_t task);
  RowKernels rows;
  bool has_amx = false;  // then bfloat16 is faster even than integers, for many tokens
};

// Those that this CPU runs, from the plainest.
const std::vector<const Isa*>& SupportedIsas();
const Isa& ActiveIsa();
// False if it is not supported.
bool SetIsa(std::string_view name);

// Each is defined by its file in levels/, where that suits the architecture.
extern const Isa kPortable, kAvx2, kAvx512, kAvx512Vnni, kAvx512Bf16, kAmx, kNeon, kNeonDot;

}  // namespace jbs::cpu

// Functions between these two may use more instructions. Flags for a whole file would not do: the linker could take
// its copy of a library's inline function, and run that on any CPU. So include every other header before them.
#define JBS_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define JBS_BEGIN_TARGET(features) \
  JBS_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define JBS_END_TARGET JBS_PRAGMA(clang attribute pop)
#else
#define JBS_BEGIN_TARGET(features) \
  JBS_PRAGMA(GCC push_options)     \
  JBS_PRAGMA(GCC target(features))
#define JBS_END_TARGET JBS_PRAGMA(GCC pop_options)
#endif

#define JBS_INLINE inline __attribute__((always_inline))
#define JBS_UNROLL JBS_PRAGMA(GCC unroll 16)
// GCC would unroll a short loop first, and then fail to vectorize it.
#define JBS_VECTORIZE JBS_PRAGMA(GCC unroll 1)
