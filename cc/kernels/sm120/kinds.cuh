// This file names the element types and the kinds of operands that a block-scaled `mma.sync` can multiply.
#pragma once

#include "common/format/weight_tile.cuh"

namespace jbs::sm120 {

enum class Element { e2m1, e2m3, e3m2, e4m3, e5m2 };  // as PTX spells them

enum class Kind {
  kBytes,  // any two MX formats: a code fills a byte, or its low six bits, or its middle four
  kMxfp4,  // two MXFP4 operands
  kNvfp4,  // two NVFP4 operands, whose scales the MMA reads as unsigned
};

constexpr int bits_of(Element element) { return element == Element::e2m1 ? 4 : element < Element::e4m3 ? 6 : 8; }

// These count the slices and the scale blocks in a weight tile's 64 of K. A *slice* is the K that one MMA takes.
constexpr int slices_of(Kind kind) { return kind == Kind::kBytes ? 2 : 1; }
constexpr int blocks_of(Kind kind) { return kind == Kind::kNvfp4 ? 4 : 2; }

}  // namespace jbs::sm120
