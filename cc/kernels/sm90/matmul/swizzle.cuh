// One channel tile of an array in shared memory, as TMA reads and writes it.
#pragma once

#include "common/util/vector.cuh"
#include "sm90/wgmma.cuh"

namespace jbs::sm90 {

// A token's row is cut into panels of at most 128 bytes, and its 16-byte pieces are swizzled, so that a
// warp's accesses meet no bank twice. One element stands for `kSpan` channels.
template <class T, int kSpan, int kRows>
struct SwizzledTile {
  using Elements = Vector<T, 2 / kSpan>;  // a thread's, at one token

  static constexpr int kRowBytes = kTileN / kSpan * sizeof(T);
  static constexpr int kAtomRowBytes = smaller(kRowBytes, 128), kAtoms = kRowBytes / kAtomRowBytes;
  static constexpr int kAtomColumns = kAtomRowBytes / sizeof(T);

  u8 atoms[kAtoms][kRows / kFragmentM][kFragmentM * kAtomRowBytes];

  // Where a pair of channels' elements lie: by default, this thread's.
  u8* at(int n8, int m, int pair = warpgroup_thread() / 4) {
    const u32 byte = pair * sizeof(Elements), in_fragment = m * kAtomRowBytes + byte % kAtomRowBytes;
    return &atoms[byte / kAtomRowBytes][n8][in_fragment ^ (in_fragment / 128 * 16)];
  }
};

}  // namespace jbs::sm90
