// This header encodes float32 rows in the packed layout, or rounds them to a plain type. It must give exactly the bytes
// that cc/kernels/common/format/blocks.cuh gives on a GPU.

void FindAmax(const float* values, int64_t subblocks, int32_t* amax_bits) {
  for (int64_t subblock = 0; subblock < subblocks; ++subblock, values += kSubblock) {
    int32_t amax = 0;
    JBS_PRAGMA(GCC unroll 1)
    for (int i = 0; i < kSubblock; ++i) amax = std::max<int32_t>(amax, to_bits(values[i]) & ~kSignBit);
    amax_bits[subblock] = amax;
  }
}

// Divides a subblock's magnitudes with rounding to odd: each quotient is truncated to 16 bits, and the float's last bit
// is set if that was inexact. Rounding the result to a code then equals rounding the exact quotient. The divisor has at
// most 28 significant bits, so no quotient is so close to a float that a double could mistake it for one.
JBS_INLINE void Divide(float* magnitudes, double divisor) {
  JBS_PRAGMA(GCC unroll 1)
  for (int i = 0; i < kSubblock; ++i) {
    const double quotient = magnitudes[i] / divisor;
    const uint64_t bits = __builtin_bit_cast(uint64_t, quotient), rest = bits & ((1ull << 37) - 1);
    const uint64_t is_inexact = (rest + (1ull << 37) - 1) >> 37;
    magnitudes[i] = __builtin_bit_cast(double, (bits - rest) | is_inexact << 29);
  }
}

// Returns stochastic rounding's noise for `kLanes` columns. It must match `noise_at` in common/format/codes.cuh.
JBS_INLINE Floats Noise(uint32_t column, const uint32_t* seeds) {
  static constexpr uint32_t kPlaces[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Words hash = (LoadWords(kPlaces) + column) * 0x9e3779b9 + seeds[0];
  hash = (hash ^ hash >> 16) * 0x85ebca6b;
  hash = (hash ^ hash >> 13 ^ seeds[1]) * 0xc2b2ae35;
  return Floats(hash >> 9 | to_bits(1.f)) - (1.f - 0x1p-24f);
}

// Rounds scaled magnitudes to codes without signs, saturating at the format's largest value.
JBS_INLINE Words Codes(Floats magnitudes, const Rounding& rounding, uint32_t column) {
  const Encoding e = rounding.element;
  magnitudes = magnitudes < e.largest() ? magnitudes : e.largest();
  const Ints exponent = Ints(magnitudes) >> 23,
             binade = exponent > e.min_exponent + 127 ? exponent : e.min_exponent + 127;
  const Floats steps = magnitudes * Floats((254 + e.mantissa_bits - binade) << 23);
  const Ints below = (binade - e.min_exponent - 127) << e.mantissa_bits;
  if (rounding.seeds == nullptr) return Words(below + Ints(steps + kRounder)) - to_bits(kRounder);
  const Ints whole = __builtin_convertvector(steps, Ints);
  return Words(below + whole - (steps - __builtin_convertvector(whole, Floats) > Noise(column, rounding.seeds)));
}

// Packs codes, one from each word, into a little-endian stream.
JBS_INLINE void PackCodes(const float* __restrict words, int bits, int64_t length, uint8_t* __restrict to) {
  if (bits == 8) {
    for (int64_t i = 0; i < length; ++i) to[i] = to_bits(words[i]);
  } else if (bits == 4) {
    for (int64_t i = 0; i < length / 2; ++i) to[i] = to_bits(words[2 * i]) | to_bits(words[2 * i + 1]) << 4;
  } else {
    for (int64_t i = 0; i < length; i += 4, to += 3) {
      uint32_t four = 0;
      JBS_UNROLL
      for (int j = 0; j < 4; ++j) four |= to_bits(words[i + j]) << 6 * j;
      to[0] = four;
      to[1] = four >> 8;
      to[2] = four >> 16;
    }
  }
}

void EncodeRow(float* values, int64_t subblocks, const SubblockScale* scales, const Rounding& given, uint8_t* codes) {
  const Rounding rounding = given;  // a local copy, which the stores below cannot alias
  const Encoding e = rounding.element;
  for (int64_t start = 0; start < subblocks * kSubblock; start += kSubblock) {
    const SubblockScale scale = scales[start / kSubblock];
    float* subblock = values + start;

    // Divide the magnitudes by the scale.
    float magnitudes[kSubblock];
    JBS_UNROLL
    for (int i = 0; i < kSubblock; i += kLanes) {
      Store(magnitudes + i, Floats(LoadWords(subblock + i) & ~kSignBit) * (scale.inverse != 0 ? scale.inverse : 1));
    }
    if (scale.inverse == 0) Divide(magnitudes, scale.divisor);

    // Round them, restore the signs, and write each code over its value.
    JBS_UNROLL
    for (int i = 0; i < kSubblock; i += kLanes) {
      const Words code = Codes(LoadFloats(magnitudes + i), rounding, rounding.start + start + i);
      const Words is_negative = Words(Ints(LoadWords(subblock + i)) >> 31);
      const Words with_sign =
          e.is_integer ? (code ^ is_negative) - is_negative : code | (is_negative & 1 << (e.bits - 1));
      Store(subblock + i, Floats(with_sign & (scale.is_finite ? 0xff : 0)));
    }
  }
  PackCodes(values, e.bits, subblocks * kSubblock, codes);
}

template <class T>
JBS_INLINE void NarrowAs(const float* values, int64_t length, void* to) {
  for (int64_t i = 0; i < length; ++i) static_cast<T*>(to)[i] = narrow<T>(values[i]);
}

void NarrowRow(const float* values, int64_t length, Dtype dtype, void* to) {
  // This loop equals `narrow<bfloat16>`, but uses only integer operations so that it vectorizes.
  for (int64_t i = 0; dtype == Dtype::kBfloat16 && i < length; ++i) {
    const uint32_t bits = to_bits(values[i]), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    static_cast<uint16_t*>(to)[i] = (bits & ~kSignBit) > kInfinityBits ? 0x7fff : rounded;
  }
  if (dtype == Dtype::kFloat16) NarrowAs<float16>(values, length, to);
  if (dtype == Dtype::kFloat32) NarrowAs<float32>(values, length, to);
}

constexpr RowKernels kRowKernels{DecodeRow, NarrowRow, FindAmax, EncodeRow};
