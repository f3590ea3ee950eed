// This file addresses the arrays that an epilogue reads and writes, by position in the matmul's result.
//
// A kernel sees the result as [batch, M, N], where batch and M may each merge several of the caller's axes. A `View`
// lists the axes that an array really has, in the array's own order, so no array is ever broadcast or transposed in
// memory. jax_blockscale/backends/gpu/epilogue/views.py works the views out.
#pragma once

#include "common/util/vector.cuh"

namespace jbs {

// A `Site` is a position in the result.
struct Site {
  int batch, m, n;
  // `room` is the number of columns from `n` to the result's edge, or `kOutside` for a row that does not exist. Inner
  // tiles give the constant `kNoEdge`, and every bounds check folds away.
  int room;

  static constexpr int kOutside = -(1 << 30), kNoEdge = 1 << 30;
};

// A `Source` says which coordinate indexes an axis of an array, and whether the axis is only a part of it.
enum Source { kBatch, kM, kN, kPartOfBatch, kPartOfM };

struct Axis {
  u32 size, divisor;  // an axis that is part of a coordinate has the index `coordinate / divisor % size`
};

// A `View` maps a site to an offset in an array. One element spans `kSpan` columns of the result: 1, 2 after an
// even/odd split, or 0 for all of them. A view of block scales spans a block.
template <int kSpan_, Source... kSources>
struct View {
  static constexpr int kSpan = kSpan_, kRank = sizeof...(kSources);
  static constexpr int elements(int columns) { return kSpan == 0 ? 1 : columns / kSpan; }

  Axis axes[larger(kRank, 1)];

  // Returns the offset of the element that is `ahead` elements along N from `site`. Only the last axis may take it past
  // 32 bits.
  u64 offset(Site site, int ahead = 0) const {
    u64 offset = 0;
    const Axis* axis = axes;
    ((offset = u64(u32(offset)) * axis->size + index<kSources>(*axis, site, ahead), ++axis), ...);
    return offset;
  }

  static bool holds(Site site, int ahead = 0) { return ahead * kSpan < site.room; }

  template <Source kSource>
  static u32 index(Axis axis, Site site, int ahead) {
    if constexpr (kSource == kN) {
      return u32(site.n) / kSpan + ahead;
    } else {
      const u32 coordinate = kSource == kBatch || kSource == kPartOfBatch ? site.batch : site.m;
      return kSource == kBatch || kSource == kM ? coordinate : coordinate / axis.divisor % axis.size;
    }
  }
};

// An `Input` is an array that an epilogue reads. `kPacked` promises that the elements of an access are contiguous and
// aligned, and so never cross the edge.
template <class T, class View, bool kPacked>
struct Input {
  const T* data;
  View view;

  // Returns the elements for `kColumns` columns from `site`, with zeros past the edge.
  template <int kColumns>
  auto load(Site site) const {
    using Elements = Vector<T, View::elements(kColumns)>;
    Elements elements{};
    if constexpr (View::kRank == 0) {
      elements[0] = *data;
    } else if constexpr (kPacked) {
      if (View::holds(site)) elements = load_vector<Elements>(data + view.offset(site));
    } else {
      static_for<View::elements(kColumns)>([&](int i) {
        if (View::holds(site, i)) elements[i] = data[view.offset(site, i)];
      });
    }
    return elements;
  }
};

// A `Coordinate` is an iota that is never in memory: it gives the index along its view's one axis.
template <class View>
struct Coordinate {
  View view;

  template <int kColumns>
  auto load(Site site) const {
    Vector<int32, View::elements(kColumns)> indices;
    static_for<View::elements(kColumns)>([&](int i) { indices[i] = view.offset(site, i); });
    return indices;
  }
};

// An `Output` is an array that an epilogue writes. Results past the edge are dropped, and `kPacked` makes the promise
// that it does for an `Input`.
template <class T, class View, bool kPacked>
struct Output {
  T* data;
  View view;

  template <int kCount>
  void store(Site site, Vector<Wide<T>, kCount> results) const {
    const Vector<T, kCount> elements = narrow<T>(results);
    if constexpr (kPacked) {
      T* to = settled(data + view.offset(site));
      if (View::holds(site)) store_vector(to, elements);
    } else {
      static_for<kCount>([&](int i) {
        T* to = settled(data + view.offset(site, i));
        if (View::holds(site, i)) *to = elements[i];
      });
    }
  }
};

}  // namespace jbs
