// This header decodes a tile of 4-bit codes for the int8 kernels, to unsigned bytes of up to 30.
// `WeightFormat::code_offset` defines the bytes.
//
// Every decoder has the same interface:
//
// - `Decode` gives the first `kCount` quartets from `codes`, for the vector of lanes at `lane`.
// - `LoadScales` gives that vector's block scales, and `kHalvesShareScale` says whether they are equal on both halves.
// - Both take `bytes`, which is the part of the tile after its codes, and is at most `kMaxBytes` long.

struct E2m1Bytes {
  template <int kCount>
  JBS_INLINE static void Decode(const WeightFormat&, const uint8_t* codes, const uint8_t*, int lane, Words* to) {
    static_assert(kE2m1Offset == 0x0c);
    const Words table = Repeated(0x0f0e0d0c, 0x18141210, 0x090a0b0c, 0x00040608);
    JBS_UNROLL
    for (int i = 0; i < kCount; ++i) to[i] = LookUp(table, Nibbles(codes + 4 * lane, i));
  }
};

struct Mxfp4Bytes : E2m1Bytes {
  static constexpr bool kHalvesShareScale = true;
  static constexpr int kMaxBytes = kTileLanes;

  JBS_INLINE static Scales LoadScales(const WeightFormat& format, const uint8_t* bytes, int lane) {
    return LoadE8m0Scales(bytes, lane, format.scale_bias());
  }
};

struct Nvfp4Bytes : E2m1Bytes {
  static constexpr bool kHalvesShareScale = false;
  static constexpr int kMaxBytes = 2 * kTileLanes;

  JBS_INLINE static Scales LoadScales(const WeightFormat&, const uint8_t* bytes, int lane) {
    return LoadE4m3Scales(bytes, lane);
  }
};

struct IntegerBytes {
  static constexpr bool kHalvesShareScale = true;

  JBS_INLINE static Scales LoadScales(const WeightFormat& format, const uint8_t* bytes, int lane) {
    return Load16BitScales(format, bytes, lane);
  }
};

struct Int4Bytes : IntegerBytes {
  static constexpr int kMaxBytes = 2 * kTileLanes;

  template <int kCount>
  JBS_INLINE static void Decode(const WeightFormat&, const uint8_t* codes, const uint8_t*, int lane, Words* to) {
    static_assert(kInt4Offset == 8);  // which flipping a code's sign bit adds
    JBS_UNROLL
    for (int i = 0; i < kCount; ++i) {
      to[i] = (LoadWords(codes + 4 * lane + i / 2 * kPlaneBytes) ^ 0x88888888) >> 4 * (i % 2) & 0x0f0f0f0f;
    }
  }
};

struct Uint4Bytes : IntegerBytes {
  static constexpr int kMaxBytes = 2 * kTileLanes + kTileLanes / 2;

  template <int kCount>
  JBS_INLINE static void Decode(const WeightFormat& format, const uint8_t* codes, const uint8_t* bytes, int lane,
                                Words* to) {
    const Words offsets = kUint4Offset * kEachByte - LoadZeroPoints(format, bytes, lane);
    JBS_UNROLL
    for (int i = 0; i < kCount; ++i) to[i] = Nibbles(codes + 4 * lane, i) + offsets;
  }
};

// Calls `visit` with the decoder for a run-time format.
template <class Visit>
JBS_INLINE void WithByteDecoder(const WeightFormat& format, Visit visit) {
  if (format.is_integer()) return format.has_zero_points ? visit(Uint4Bytes{}) : visit(Int4Bytes{});
  format.scale_type == ScaleType::kE8m0 ? visit(Mxfp4Bytes{}) : visit(Nvfp4Bytes{});
}
