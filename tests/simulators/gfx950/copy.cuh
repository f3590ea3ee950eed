// This file stands in for cc/kernels/gfx950/copy.cuh, which is assembly.
#pragma once

namespace jbs::gfx950 {

template <int kBytes>
void copy_to_lds(void* to, const void* from) {
  simulator::global_load_lds(from, to, kBytes);
}

}  // namespace jbs::gfx950
