// These functions keep an infinity or a NaN from reaching the gradients of tokens that it is hidden from.
//
// Where a query does not see a key, P and dS are zero. But the later matmuls multiply those by the key, the query and
// the cotangent, and zero times infinity is NaN. So such elements are set to zero in shared memory. To make their
// token's dS NaN wherever it is not hidden, a NaN goes into its value or its log-sum-exp, which no later matmul reads.
//
// All consumer threads must call each function, and meet at a barrier before they use what it writes.
#pragma once

#include "common/attention/backward/config.cuh"

namespace jbs::attention {

template <class T>
inline bool are_finite(const Vector<u32, 4>& pairs) {
  // Adding one to an exponent of all ones carries into the place of the sign.
  constexpr u32 kExponents = kSame<T, bfloat16> ? 0x7f807f80 : 0x7c007c00, kOnes = (kExponents & -kExponents) * 0x10001;
  u32 carries = 0;
  static_for<4>([&](int i) { carries |= (pairs[i] & kExponents) + kOnes; });
  return (carries & 0x80008000) == 0;
}

// Sets one of a tile's vectors of 16 bytes to zero if it is not all finite, and then calls `mark` with its row.
template <class T, int kRows, int kHeadSize>
__forceinline__ void zero_non_finite(SmemTile<kRows, kHeadSize>& tile, u32 vector, auto mark) {
  auto* own = reinterpret_cast<Vector<u32, 4>*>(&tile) + vector;
  if (are_finite<T>(load_vector<Vector<u32, 4>>(own))) return;
  store_vector(own, Vector<u32, 4>{});
  mark(vector / 8 % kRows);
}

template <class T, BackwardConfig C, Features F>
__forceinline__ void clean_keys(KeysAndValues<C, F>& tile) {
  constexpr u16 kNan = 0x7fff;  // in either type
  static_for<sizeof(tile.keys) / 16 / kConsumerThreads>([&](int pass) {
    zero_non_finite<T>(tile.keys, pass * kConsumerThreads + threadIdx.x,
                       [&](int key) { *static_cast<u16*>(tile.values.vector_at(key, 0)) = kNan; });
  });
}

// Returns whether a tile of queries needs `clean_queries`, which would slow every step down if all took it.
template <int kQueries>
__forceinline__ bool may_be_non_finite(const QueryStatistics<kQueries>& statistics) {
  constexpr int kOwn = ceil_div(kQueries, 32);
  const auto deltas = load_vector<Vector<u32, kOwn>>(&statistics.delta[threadIdx.x * kOwn % kQueries]);
  u32 bits = 0;
  static_for<kOwn>([&](int i) { bits |= deltas[i]; });
  return __any_sync(~0u, bits & 1);
}

template <class T, BackwardConfig C, Features F>
__forceinline__ void clean_queries(QueriesAndCotangents<C, F>& tile) {
  const auto mark = [&](int query) { tile.statistics.log_sum_exp[query] = from_bits(kNanBits); };
#pragma unroll 1
  for (u32 vector = threadIdx.x; vector < sizeof(tile.queries) / 16; vector += kConsumerThreads) {
    zero_non_finite<T>(tile.queries, vector, mark);
    zero_non_finite<T>(tile.cotangents, vector, mark);
  }
}

}  // namespace jbs::attention
