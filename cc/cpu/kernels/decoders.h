// This header decodes a weight tile's codes and scale bytes to floats. A vector takes `kLanes` consecutive lanes of the
// tile. cc/cpu/microkernel.h defines the terms lane, side, half, quartet and plane.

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

// Every decoder has the same interface. `Quartet` loads one quartet of each lane, as four bytes. `Value` decodes one of
// those bytes to `kGain` times its value, and the caller divides the gain out.
#ifndef JBS_HAS_OWN_FP4_DECODER
struct Fp4Decoder {
  static constexpr int kBits = 4;
  static constexpr float kGain = 0x1p25f;

  JBS_INLINE Words Quartet(const uint8_t* codes, int quartet) const {
    // The table holds twice each E2M1 value, as a signed byte.
    return LookUp(Repeated(0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc), Nibbles(codes, quartet));
  }
  JBS_INLINE Floats Value(Words quartet, int byte) const { return ByteAtTop(quartet, byte); }
};
#endif

struct Int8Decoder {
  static constexpr int kBits = 8;
  static constexpr float kGain = 0x1p30f;

  JBS_INLINE Words Quartet(const uint8_t* codes, int quartet) const { return LoadWords(codes + quartet * kPlaneBytes); }
  JBS_INLINE Floats Value(Words quartet, int byte) const { return ByteAtTop(quartet, byte); }
};

template <int kBits_>
struct MinifloatDecoder {
  static constexpr int kBits = kBits_;
  static constexpr float kGain = 1;
  Minifloat decode;

  JBS_INLINE Words Quartet(const uint8_t* codes, int quartet) const {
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

// Calls `visit` with the decoder for a run-time encoding.
template <class Visit>
JBS_INLINE void WithDecoder(Encoding e, Visit visit) {
  if (e.bits == 4) return visit(Fp4Decoder{});
  if (e.is_integer) return visit(Int8Decoder{});
  if (e.bits == 6) return visit(MinifloatDecoder<6>{Minifloat(e)});
  visit(MinifloatDecoder<8>{Minifloat(e)});
}

// `Scales` holds a vector of block scales for each half of a side.
struct Scales {
  Floats halves[2];
};

// Neither of the two loaders below checks for a NaN scale byte: such a byte has already made its column's entry of
// `row_scales` NaN.
JBS_INLINE Scales LoadE8m0Scales(const uint8_t* bytes, int lane, int bias) {
  const Ints exponent = Ints(LoadWidenedBytes(bytes + lane)) - bias;
  const Floats scale = Floats((exponent > 0 ? exponent : 0) << 23);
  return {scale, scale};
}

// Within a pair of columns, E4M3 scales are stored by side and then by column, so this permutes them into lane order.
JBS_INLINE Scales LoadE4m3Scales(const uint8_t* bytes, int lane) {
  const Words by_side = LoadWidenedHalves(bytes + 2 * lane);
  const Words both = LookUp(by_side, Repeated(0x03020100, 0x0b0a0908, 0x07060504, 0x0f0e0d0c));
  const Minifloat decode(kE4m3);
  return {decode.Magnitude(both << 24), decode.Magnitude(both << 16)};
}

// `TileScales` holds one tile's block scales as floats, by half and lane, whatever their stored type.
struct TileScales {
  float halves[2][kTileLanes];

  // Loads the scales of the lanes from `first` up to `end`.
  void Load(const MicrokernelArgs& args, int64_t k_tile, int first, int end) {
    const WeightFormat& format = args.format;
    if (format.scale_type == ScaleType::kFloat32) {
      const float* column = args.float_scales + k_tile / format.tiles_per_float_scale;
      for (int lane = first; lane < end; lane += 2) {
        const float scale = column[std::min(lane / 2, args.n - 1) * format.float_scales_per_row];
        halves[0][lane] = halves[0][lane + 1] = halves[1][lane] = halves[1][lane + 1] = scale;
      }
      return;
    }
    const uint8_t* bytes = args.Tile(k_tile) + format.code_bytes();
    const bool is_e8m0 = format.scale_type == ScaleType::kE8m0;
    for (int lane = first, bias = format.scale_bias(); lane < end; lane += kLanes) {
      const Scales scales = is_e8m0 ? LoadE8m0Scales(bytes, lane, bias) : LoadE4m3Scales(bytes, lane);
      Store(halves[0] + lane, scales.halves[0]);
      Store(halves[1] + lane, scales.halves[1]);
    }
  }
};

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
