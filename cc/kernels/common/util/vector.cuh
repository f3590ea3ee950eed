// A `Vector` is a few adjacent values, which are loaded and stored in as few accesses as their size allows.
#pragma once

#include "common/util/numerics.cuh"

namespace jbs {

// Returns the size of the widest access, of up to 16 bytes, that divides `bytes`.
constexpr int access_bytes(int bytes) { return smaller(bytes & -bytes, 16); }

template <class T, int kCount>
struct alignas(access_bytes(kCount * sizeof(T))) Vector {
  T values[kCount];

  T& operator[](int index) { return values[index]; }
  const T& operator[](int index) const { return values[index]; }
};

// A `Pair` is two adjacent values. In a matmul they usually belong to an even n and the odd n after it.
template <class T>
using Pair = Vector<T, 2>;

template <int kBytes>
auto word_of() {
  if constexpr (kBytes == 1) return u8{};
  if constexpr (kBytes == 2) return u16{};
  if constexpr (kBytes == 4) return u32{};
  if constexpr (kBytes == 8) return uint2{};
  if constexpr (kBytes == 16) return uint4{};
}

// `Word<V>` is the built-in type in which a V is moved, since the compiler may split a plain copy of a struct.
template <class V>
using Word = decltype(word_of<alignof(V)>());
template <class V>
using Words = Vector<Word<V>, sizeof(V) / alignof(V)>;

template <class V>
inline V load_vector(const void* from) {
  Words<V> words;
  static_for<sizeof(V) / alignof(V)>([&](int i) { words[i] = static_cast<const Word<V>*>(from)[i]; });
  return __builtin_bit_cast(V, words);
}

// Loads up to 16 bytes of adjacent values, with zeros after the first `room`. With `kIsAligned` that is one access, and
// `room` must not end inside it.
template <int kCount, bool kIsAligned, class T>
inline Vector<T, kCount> load_first(const T* from, int room) {
  using Values = Vector<T, kCount>;
  if constexpr (kIsAligned) {
    Word<Values> word{};
    if (room > 0) word = *reinterpret_cast<const Word<Values>*>(from);
    return __builtin_bit_cast(Values, word);
  } else {
    Values values{};
    static_for<kCount>([&](int i) {
      if (i < room) values[i] = from[i];
    });
    return values;
  }
}

template <class V>
inline void store_vector(void* to, V vector) {
  const auto words = __builtin_bit_cast(Words<V>, vector);
  static_for<sizeof(V) / alignof(V)>([&](int i) { static_cast<Word<V>*>(to)[i] = words[i]; });
}

template <class T, int kCount>
inline Vector<Wide<T>, kCount> widen(const Vector<T, kCount>& narrow) {
  Vector<Wide<T>, kCount> wide;
  if constexpr (kSame<T, bfloat16> && kCount % 2 == 0) {
    const auto words = __builtin_bit_cast(Vector<u32, kCount / 2>, narrow);
    static_for<kCount>(
        [&](int i) { wide[i] = from_bits(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xffff0000); });
  } else {
    static_for<kCount>([&](int i) { wide[i] = widen(narrow[i]); });
  }
  return wide;
}

template <class T, int kCount>
inline Vector<T, kCount> narrow(Vector<Wide<T>, kCount> wide) {
  if constexpr ((kSame<T, bfloat16> || kSame<T, float16>) && kCount % 2 == 0) {
    Vector<u32, kCount / 2> words;
    static_for<kCount / 2>([&](int i) {
      const float low = wide[2 * i], high = wide[2 * i + 1];
      words[i] = kSame<T, bfloat16> ? round_to_bf16x2(low, high) : round_to_f16x2(low, high);
    });
    return __builtin_bit_cast(Vector<T, kCount>, words);
  } else {
    Vector<T, kCount> narrowed;
    static_for<kCount>([&](int i) { narrowed[i] = narrow<T>(wide[i]); });
    return narrowed;
  }
}

}  // namespace jbs
