// This header decodes a weight tile's codes to floats. A vector takes `kLanes` consecutive lanes of the tile.
// cc/cpu/microkernel.h defines the terms lane, side, half, quartet and plane.

// A `Minifloat` decodes floating-point codes, each of which must be in the top bits of its word.
class Minifloat {
 public:
  explicit Minifloat(Encoding e)
      : exponent_bits_(e.bits - 1 - e.mantissa_bits),
        magnitude_mask_(((1u << (e.bits - 1)) - 1) << (32 - e.bits)),
        rebias_((126 + e.min_exponent) << 23),
        smallest_normal_(from_bits((127 + e.min_exponent) << 23)) {}

  // Returns each code's magnitude. `normal` is too large for a subnormal code and `subnormal` is never too small for a
  // normal one, so the smaller of the two is right.
  JBS_INLINE Floats Magnitude(Words top) const {
    const Floats normal = Floats(((top & magnitude_mask_) >> (8 - exponent_bits_)) + rebias_);
    const Floats subnormal = 2 * normal - smallest_normal_;
    return subnormal < normal ? subnormal : normal;
  }
  JBS_INLINE Floats operator()(Words top) const { return Floats(Words(Magnitude(top)) | (top & kSignBit)); }

 private:
  int exponent_bits_;
  uint32_t magnitude_mask_, rebias_;
  float smallest_normal_;
};

constexpr uint32_t kEachByte = 0x01010101;

// Returns one quartet of 4-bit codes from each lane, with each code in the low bits of a byte.
JBS_INLINE Words Nibbles(const uint8_t* codes, int quartet) {
  return LoadWords(codes + quartet / 2 * kPlaneBytes) >> 4 * (quartet % 2) & 0x0f0f0f0f;
}

// Returns signed byte number `byte` of each word, times 2^24.
JBS_INLINE Floats ByteAtTop(Words bytes, int byte) {
  const uint32_t picks = byte << 24 | 0x808080, next = 4 << 24;
  const bool saves_a_step = kLooksUpInOneStep && (byte == 1 || byte == 2);
  const Words top = saves_a_step ? LookUp(bytes, Repeated(picks, picks + next, picks + 2 * next, picks + 3 * next))
                                 : (byte == 0 ? bytes << 24 : bytes << (24 - 8 * byte) & 0xff000000);
  return __builtin_convertvector(Ints(top), Floats);
}

// Every decoder has the same interface. `Quartet` loads one quartet of each lane, as four bytes, given the lanes' zero
// points. `Value` decodes one of those bytes to `kGain` times its value, and the caller divides the gain out.
// `kIsInteger` marks the integer formats, whose scales may have any size and any mantissa.
#ifndef JBS_HAS_OWN_FP4_DECODER
struct Fp4Decoder {
  static constexpr int kBits = 4;
  static constexpr float kGain = 0x1p25f;
  static constexpr bool kIsInteger = false;

  JBS_INLINE Words Quartet(const uint8_t* codes, int quartet, Words) const {
    // The table holds twice each E2M1 value, as a signed byte.
    return LookUp(Repeated(0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc), Nibbles(codes, quartet));
  }
  JBS_INLINE Floats Value(Words quartet, int byte) const { return ByteAtTop(quartet, byte); }
};
#endif

struct Mxint8Decoder {
  static constexpr int kBits = 8;
  static constexpr float kGain = 0x1p30f;
  static constexpr bool kIsInteger = false;

  JBS_INLINE Words Quartet(const uint8_t* codes, int quartet, Words) const {
    return LoadWords(codes + quartet * kPlaneBytes);
  }
  JBS_INLINE Floats Value(Words quartet, int byte) const { return ByteAtTop(quartet, byte); }
};

// The integer formats' decoders give a quartet as signed bytes.
template <int kBits_>
struct IntegerDecoder {
  static constexpr int kBits = kBits_;
  static constexpr float kGain = 0x1p24f;
  static constexpr bool kIsInteger = true;

  JBS_INLINE Floats Value(Words quartet, int byte) const { return ByteAtTop(quartet, byte); }
};
struct Int8Decoder : IntegerDecoder<8> {
  JBS_INLINE Words Quartet(const uint8_t* codes, int quartet, Words) const {
    return LoadWords(codes + quartet * kPlaneBytes);
  }
};
struct Int4Decoder : IntegerDecoder<4> {
  static constexpr float kGain = 0x1p28f;  // a code keeps its sign at the top of its byte

  JBS_INLINE Words Quartet(const uint8_t* codes, int quartet, Words) const {
    return LoadWords(codes + quartet / 2 * kPlaneBytes) << (quartet % 2 ? 0 : 4) & 0xf0f0f0f0;
  }
};
struct Uint4Decoder : IntegerDecoder<4> {
  JBS_INLINE Words Quartet(const uint8_t* codes, int quartet, Words zero_points) const {
    return Words(Bytes(Nibbles(codes, quartet)) - Bytes(zero_points));
  }
};

template <int kBits_>
struct MinifloatDecoder {
  static constexpr int kBits = kBits_;
  static constexpr float kGain = 1;
  static constexpr bool kIsInteger = false;
  Minifloat decode;

  JBS_INLINE Words Quartet(const uint8_t* codes, int quartet, Words) const {
    if (kBits == 8) return LoadWords(codes + quartet * kPlaneBytes);
    // In FP6, three quartets take the top six bits of three planes' bytes, and a fourth takes the two bits that each
    // byte has left.
    const uint8_t* three = codes + quartet / 4 * 3 * kPlaneBytes;
    if (quartet % 4 < 3) return LoadWords(three + quartet % 4 * kPlaneBytes);
    Words spare_bits{};
    JBS_UNROLL
    for (int i = 0; i < 3; ++i) spare_bits |= (LoadWords(three + i * kPlaneBytes) & 0x03030303) << (2 + 2 * i);
    return spare_bits;
  }
  JBS_INLINE Floats Value(Words quartet, int byte) const { return decode(quartet << (24 - 8 * byte)); }
};

// Calls `visit` with the decoder for a run-time format.
template <class Visit>
JBS_INLINE void WithDecoder(const WeightFormat& format, Visit visit) {
  const Encoding e = format.element;
  if (format.has_zero_points) return visit(Uint4Decoder{});
  if (format.is_integer()) return e.bits == 4 ? visit(Int4Decoder{}) : visit(Int8Decoder{});
  if (e.bits == 4) return visit(Fp4Decoder{});
  if (e.is_integer) return visit(Mxint8Decoder{});
  if (e.bits == 6) return visit(MinifloatDecoder<6>{Minifloat(e)});
  visit(MinifloatDecoder<8>{Minifloat(e)});
}

// Returns one value of a quartet times its block scale. With `kForBfloat16` the result's top 16 bits are the nearest
// bfloat16. Only an integer format's values need rounding for that.
template <bool kForBfloat16, class Decoder>
JBS_INLINE Floats ScaledValue(const Decoder& decoder, Words quartet, int byte, Floats scale) {
  const Floats value = decoder.Value(quartet, byte) * (1 / Decoder::kGain) * scale;
  if (!(kForBfloat16 && Decoder::kIsInteger)) return value;
  return Floats(Words(value) + 0x7fff + (Words(value) >> 16 & 1));
}
