// This header decodes a weight tile's block scales and zero points. A vector takes `kLanes` consecutive lanes of the
// tile.

// `Scales` holds a vector of block scales for each half of a side.
struct Scales {
  Floats halves[2];
};

// No loader below checks for a scale that is not finite: such a scale has already made its column's entry of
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

// Returns the place of a lane's scale among an integer tile's, which is also that of its zero point.
// jax_blockscale/array/integer_tiles.py stores them by pair of columns, then by side, and then by column.
constexpr int GroupOfLane(bool sides_share_scale, int lane) {
  return sides_share_scale ? lane / 2 : lane / 4 * 4 + lane % 2 * 2 + lane / 2 % 2;
}

// The two loaders of an integer tile read more than they need, and so end their reads at the last byte that they do
// need. The bytes before it are in the tile, but those after it may be past the end of the weight.
template <bool kSidesShareScale>
JBS_INLINE Floats Load16BitScales(ScaleType type, const uint8_t* bytes, int lane) {
  constexpr int kUnused = kLanes - (kLanes >> kSidesShareScale);
  const uint8_t* from = bytes + 2 * ((lane >> kSidesShareScale) - kUnused);
  const Floats stored = type == ScaleType::kFloat16 ? LoadFloat16s(from) : Floats(LoadWidenedHalves(from) << 16);
  return ByLane<Floats>([&](int i) { return stored[kUnused + GroupOfLane(kSidesShareScale, i)]; });
}
JBS_INLINE Scales Load16BitScales(const WeightFormat& format, const uint8_t* bytes, int lane) {
  const Floats scale = format.sides_share_scale ? Load16BitScales<true>(format.scale_type, bytes, lane)
                                                : Load16BitScales<false>(format.scale_type, bytes, lane);
  return {scale, scale};
}

// Returns each lane's zero point, in all four bytes of its word. `bytes` is the start of the tile's scales.
template <bool kSidesShareScale>
JBS_INLINE Words LoadZeroPoints(const uint8_t* bytes, int lane) {
  constexpr int kUnused = 8 - (kLanes >> kSidesShareScale) / 2;
  const Words stored =
      BroadcastPair(bytes + 2 * (kTileLanes >> kSidesShareScale) + (lane >> kSidesShareScale) / 2 - kUnused);
  const Words picks = ByLane<Words>([](int i) { return (kUnused + GroupOfLane(kSidesShareScale, i) / 2) * kEachByte; });
  return LookUp(stored, picks) >> Repeated(0, 0, 4, 4) & 0x0f0f0f0f;
}
JBS_INLINE Words LoadZeroPoints(const WeightFormat& format, const uint8_t* bytes, int lane) {
  return format.sides_share_scale ? LoadZeroPoints<true>(bytes, lane) : LoadZeroPoints<false>(bytes, lane);
}

// `TileScales` holds what `Decoder` needs of one tile besides its codes: the block scales as floats, by half and lane,
// whatever their stored type, and any zero points.
template <class Decoder>
struct TileScales {
  static constexpr bool kHasZeroPoints = kSame<Decoder, Uint4Decoder>;

  float halves[2][kTileLanes];
  uint32_t zero_points[kTileLanes];

  JBS_INLINE Words ZeroPoints(int lane) const { return kHasZeroPoints ? LoadWords(zero_points + lane) : Words{}; }

  // Loads the scales of the lanes from `first` up to `end`.
  void Load(const MicrokernelArgs& args, int64_t k_tile, int first, int end) {
    const WeightFormat& format = args.format;
    if (!Decoder::kIsInteger && format.scale_type == ScaleType::kFloat32) {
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
      const Scales scales = Decoder::kIsInteger
                                ? Load16BitScales(format, bytes, lane)
                                : (is_e8m0 ? LoadE8m0Scales(bytes, lane, bias) : LoadE4m3Scales(bytes, lane));
      Store(halves[0] + lane, scales.halves[0]);
      Store(halves[1] + lane, scales.halves[1]);
      if (kHasZeroPoints) Store(zero_points + lane, LoadZeroPoints(format, bytes, lane));
    }
  }
};
