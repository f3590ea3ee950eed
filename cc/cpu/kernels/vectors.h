// This header defines the SIMD types that the kernels are written on. The ISA's file must first define `kBytes`, the
// size of a vector register, and `kRegisters`, the number of them.

constexpr int kLanes = kBytes / 4;

using Floats = float __attribute__((vector_size(kBytes)));
using Ints = int32_t __attribute__((vector_size(kBytes)));
using Words = uint32_t __attribute__((vector_size(kBytes)));
using Bytes = uint8_t __attribute__((vector_size(kBytes)));

JBS_INLINE Words LoadWords(const void* from) {
  Words words;
  std::memcpy(&words, from, kBytes);
  return words;
}
JBS_INLINE Floats LoadFloats(const float* from) { return Floats(LoadWords(from)); }
JBS_INLINE void Store(float* to, Floats values) { std::memcpy(to, &values, kBytes); }
JBS_INLINE void Store(uint32_t* to, Words words) { std::memcpy(to, &words, kBytes); }

// Returns the two words at `from`, repeated across the vector.
JBS_INLINE Words BroadcastPair(const void* from) {
  using Pairs = uint64_t __attribute__((vector_size(kBytes)));
  uint64_t pair;
  std::memcpy(&pair, from, sizeof pair);
  return Words(Pairs{} + pair);
}

// Returns the four words, repeated across the vector.
JBS_INLINE Words Repeated(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  const uint32_t words[] = {a, b, c, d, a, b, c, d, a, b, c, d, a, b, c, d};
  return LoadWords(words);
}

// Returns the vector whose lane i is `of_lane(i)`. The compiler turns this into a constant or a shuffle where it can.
template <class Vector, int... kLane>
JBS_INLINE Vector ByLane(auto of_lane, std::integer_sequence<int, kLane...>) {
  return Vector{of_lane(kLane)...};
}
template <class Vector>
JBS_INLINE Vector ByLane(auto of_lane) {
  return ByLane<Vector>(of_lane, std::make_integer_sequence<int, kLanes>());
}

// Each ISA defines the four functions below.

// Shuffles bytes within each 16 bytes of the vector: byte i of the result is `table[indices[i]]`. An index must be
// below 16. On an ISA that sets `kLooksUpInOneStep` it may also be 0x80, which gives zero.
JBS_INLINE Words LookUp(Words table, Words indices);
// These load `kLanes` values of 8 or 16 bits, and zero-extend each to a word.
JBS_INLINE Words LoadWidenedBytes(const uint8_t* from);
JBS_INLINE Words LoadWidenedHalves(const uint8_t* from);
// Loads `kLanes` float16 values. Subnormal ones are exact, even on a thread that flushes float32's to zero.
JBS_INLINE Floats LoadFloat16s(const uint8_t* from);
