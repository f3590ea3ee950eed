// Vectors of a level's `kBytes`, of which it has `kRegisters`.

constexpr int kLanes = kBytes / 4;

using Floats = float __attribute__((vector_size(kBytes)));
using Ints = int32_t __attribute__((vector_size(kBytes)));
using Words = uint32_t __attribute__((vector_size(kBytes)));

JBS_INLINE Words LoadWords(const void* from) {
  Words words;
  std::memcpy(&words, from, kBytes);
  return words;
}
JBS_INLINE Floats LoadFloats(const float* from) { return Floats(LoadWords(from)); }
JBS_INLINE void Store(float* to, Floats values) { std::memcpy(to, &values, kBytes); }

// Two words, in every two lanes.
JBS_INLINE Words BroadcastPair(const void* from) {
  using Pairs = uint64_t __attribute__((vector_size(kBytes)));
  uint64_t pair;
  std::memcpy(&pair, from, sizeof pair);
  return Words(Pairs{} + pair);
}

// Four words, in every four lanes.
JBS_INLINE Words Repeated(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  const uint32_t words[] = {a, b, c, d, a, b, c, d, a, b, c, d, a, b, c, d};
  return LoadWords(words);
}

// What each level defines for itself.

// Within each sixteen bytes, the one of `table` that each byte of `indices` names. They are below sixteen,
// or where a level `kLooksUpInOneStep`, 0x80 for a zero.
JBS_INLINE Words LookUp(Words table, Words indices);
JBS_INLINE Words LoadWidenedBytes(const uint8_t* from);
JBS_INLINE Words LoadWidenedHalves(const uint8_t* from);
