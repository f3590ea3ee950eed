// A `Pitched` array has rows that need not follow one another, as in a slice of the columns of a wider array.
#pragma once

#include "common/util/numerics.cuh"

namespace jbs {

struct Pitch {
  int first, stride;  // the offset of the first row, and the distance between rows, in elements
};

template <class T>
struct Pitched {
  const T* data;
  Pitch pitch;

  const T* row(u64 index) const { return data + pitch.first + index * u32(pitch.stride); }
};

}  // namespace jbs
