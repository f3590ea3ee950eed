// This file wraps programmatic dependent launch (PDL), which lets two consecutive kernels overlap.
//
// The second kernel may start once every CTA of the first has called `pdl_launch_dependents`. It sees the first
// kernel's writes only after it has called `pdl_wait`. The compiler may move an `__ldg` above that wait, so
// nothing that the first kernel might write is read by one.
#pragma once

namespace jbs {

#if __CUDA_ARCH__ >= 900
inline void pdl_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }
inline void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else  // before Hopper, kernels never overlap
inline void pdl_launch_dependents() {}
inline void pdl_wait() {}
#endif

// These two are all that a kernel may do, before its wait, with memory that the kernel before it may still write. They
// leave nothing stale in L1. `peek` may give the old value or the new one.
inline void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
inline int peek(const int* address) { return *static_cast<const volatile int*>(address); }

}  // namespace jbs
