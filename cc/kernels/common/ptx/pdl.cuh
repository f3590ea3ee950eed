// Where a launch lets two kernels overlap, the second starts once every block of the first has allowed it, and sees
// the first one's writes only after waiting.
#pragma once

namespace jbs {

#if __CUDA_ARCH__ >= 900
inline void pdl_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }
inline void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else  // kernels never overlap
inline void pdl_launch_dependents() {}
inline void pdl_wait() {}
#endif

}  // namespace jbs
