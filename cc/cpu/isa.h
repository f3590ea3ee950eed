// This header declares the run-time dispatch on the CPU's instruction set (ISA). Each file in isa/ compiles the headers
// in kernels/ for its ISAs, and exports a table of function pointers for each. Users know an ISA as a "level", from
// JAX_BLOCKSCALE_CPU_LEVEL.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "cc/cpu/rows.h"

namespace jbs::cpu {

struct Attention;
struct MicrokernelArgs;

// An `Isa` is the table of kernels that were compiled for one instruction set.
struct Isa {
  const char* name;
  void (*matmul_f32)(const MicrokernelArgs&);
  void (*matmul_int8)(const MicrokernelArgs&);
  void (*matmul_bf16)(const MicrokernelArgs&);  // null if the ISA has no bfloat16 dot product
  void (*attend)(const Attention&, int64_t task);
  RowKernels rows;
  bool has_amx = false;  // with AMX, bfloat16 is faster even than int8 at large M
};

// Returns the ISAs that this CPU supports, from the most basic to the most advanced.
const std::vector<const Isa*>& SupportedIsas();
const Isa& ActiveIsa();
// Makes the named ISA the active one. Returns false, and changes nothing, if this CPU does not support it.
bool SetIsa(std::string_view name);

// The files in isa/ define these tables, each only on the architecture that it is for.
extern const Isa kPortable, kAvx2, kAvx512, kAvx512Vnni, kAvx512Bf16, kAmx, kNeon, kNeonDot;

}  // namespace jbs::cpu

// Functions between JBS_BEGIN_TARGET and JBS_END_TARGET may use the named CPU features. Compiler flags for a whole file
// would be unsafe: the linker could keep that file's copy of a library's inline function, and run it on any CPU. For
// the same reason, include every other header before JBS_BEGIN_TARGET.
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
// JBS_VECTORIZE keeps a short loop rolled. GCC would otherwise unroll it first, and then fail to vectorize it.
#define JBS_VECTORIZE JBS_PRAGMA(GCC unroll 1)
