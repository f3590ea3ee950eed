// A `SwizzledTile` is 64 columns of an epilogue's operand or result in shared memory, in the layout that TMA reads and
// writes.
//
// Its rows are cut into *swizzle atoms* of at most 128 bytes, each of which is one TMA box. Within an atom the 16-byte
// vectors are permuted, so that a warp's accesses have no bank conflicts. One element spans `kSpan` columns.
#pragma once

#include "common/util/vector.cuh"
#include "sm90/wgmma.cuh"

namespace jbs::sm90 {

template <class T, int kSpan, int kRows>
struct SwizzledTile {
  using Elements = Vector<T, 2 / kSpan>;  // a thread's elements in one row

  static constexpr int kRowBytes = kTileN / kSpan * sizeof(T);
  static constexpr int kAtomRowBytes = smaller(kRowBytes, 128), kAtoms = kRowBytes / kAtomRowBytes;
  static constexpr int kAtomColumns = kAtomRowBytes / sizeof(T);

  u8 atoms[kAtoms][kRows / kFragmentM][kFragmentM * kAtomRowBytes];

  // Returns the address of a pair of columns, by default this thread's, in row `m` of an n8 fragment.
  u8* at(int n8, int m, int pair = warpgroup_thread() / 4) {
    const u32 byte = pair * sizeof(Elements), in_fragment = m * kAtomRowBytes + byte % kAtomRowBytes;
    return &atoms[byte / kAtomRowBytes][n8][in_fragment ^ (in_fragment / 128 * 16)];
  }
};

}  // namespace jbs::sm90
