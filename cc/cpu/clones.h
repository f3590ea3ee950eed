// Compiles a function for several instruction sets, of which the loader picks one.
#pragma once

// A helper must be inlined into each clone to be compiled for its instruction set.
#define JBS_INLINE inline __attribute__((always_inline))
#if defined(__x86_64__) && defined(__GLIBC__)
#define JBS_CLONED __attribute__((target_clones("arch=x86-64-v3", "default")))
#else
#define JBS_CLONED
#endif
// The same, with all that it calls inlined.
#define JBS_CLONED_WHOLE JBS_CLONED __attribute__((flatten))
