// One channel tile of an array in shared memory, as the copy engine reads and writes it.
#pragma once

#include "common/util/vector.cuh"
#include "sm90/wgmma.cuh"

namespace jbs::sm90 {

// A token's row is cut into panels of at most 128 bytes, and its 16-byte pieces are swizzled, so that a
// warp's accesses meet no bank twice. One element stands for `kSpan` channels.
template <class T, int kSpan, int kTokens>
struct SwizzledTile {
  using Elements = Vector<T, 2 / kSpan>;  // a thread's, at one token

  static constexpr int kRowBytes = kTileChannels / kSpan * sizeof(T);
  static constexpr int kPanelBytes = smaller(kRowBytes, 128), kPanels = kRowBytes / kPanelBytes;
  static constexpr int kPanelColumns = kPanelBytes / sizeof(T);

  u8 panels[kPanels][kTokens / kQuadTokens][kQuadTokens * kPanelBytes];

  // Where a pair of channels' elements lie: by default, this thread's.
  u8* at(int quad, int token, int pair = warpgroup_thread() / 4) {
    const u32 byte = pair * sizeof(Elements), in_quad = token * kPanelBytes + byte % kPanelBytes;
    return &panels[byte / kPanelBytes][quad][in_quad ^ (in_quad / 128 * 16)];
  }
};

}  // namespace jbs::sm90
