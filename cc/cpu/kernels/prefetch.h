// This header prefetches a weight's tiles.

enum class Cache { kL2 = 2, kL1 = 3 };  // the locality argument of `__builtin_prefetch`

template <int kLength, Cache kInto = Cache::kL1>
JBS_INLINE void PrefetchBytes(const uint8_t* from) {
  JBS_UNROLL
  for (int offset = 0; offset < kLength; offset += 64) __builtin_prefetch(from + offset, 0, int(kInto));
}

// Prefetches a share of the tile at `later`. Microkernels stride across a tile's planes, which the hardware prefetcher
// does not predict. So a caller that reads `kCount` lanes of one tile prefetches the same fraction of a later one,
// sized for the format with the most scale bytes.
template <int kBits, int kCount>
JBS_INLINE void Prefetch(const uint8_t* later, int lane) {
  constexpr int kLaneBytes = 4 * kBits + 2;
  PrefetchBytes<kCount * kLaneBytes>(later + lane * kLaneBytes);
}
