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

}  // namespace jbs
