// Many bfloat16 tokens on a `MatrixUnit`: a few tiles are decoded into L1, and 16 tokens at a time pass over them.
//
// A column of a matrix must meet the same activations as the others, so a channel's two lanes go to neighbouring rows.
// That takes `OneSide(low, high, side)`: every other lane of two vectors.

constexpr int kGroups = kTileChannels / kLanes;  // of channels, each with a register for its sums
using ChannelSums = Floats[kGroups];

struct MatrixPanel {
  static constexpr int kTiles = 4;

  // By tile, half of a side and group. The rows are in the order of a `Bfloat16Tile`.
  Words weights[kTiles][2][kGroups][kSideDepth / 4][2];
  int64_t first_tile, tiles;

  template <class Decoder>
  void Decode(const StripProduct p, const Decoder decoder) {
    for (int64_t i = 0; i < tiles; ++i) {
      TileScales scales;
      scales.Load(p, first_tile + i, 0, kTileLanes);
      for (int group = 0, lane = 0; group < kGroups; ++group, lane += 2 * kLanes) {
        Prefetch<Decoder::kBits, 2 * kLanes>(p.Tile(first_tile + i + kTiles), lane);
        const uint8_t* codes = p.Tile(first_tile + i) + 4 * lane;
        JBS_PRAGMA(GCC unroll 4)
        for (int index = 0; index < kQuartets; ++index) {
          const Words low = decoder.Quartet(codes, index), high = decoder.Quartet(codes + kBytes, index);
          const float* both_scales = scales.halves[index / 4] + lane;
          JBS_UNROLL
          for (int side = 0; side < 2; ++side) {
            const Words quartet = OneSide(low, high, side);
            const Floats scale = Floats(OneSide(LoadWords(both_scales), LoadWords(both_scales + kLanes), side));
            Floats values[4];
            JBS_UNROLL
            for (int byte = 0; byte < 4; ++byte) {
              values[byte] = decoder.Value(quartet, byte) * (1 / Decoder::kGain) * scale;
            }
            auto* rows = weights[i][index / 4][group] + index % 4 * 2;
            rows[0][side] = JoinBfloat16(values), rows[1][side] = JoinBfloat16(values + 2);
          }
        }
      }
    }
  }

  // Registers 0 to 3 hold sums, 4 and 5 activations, and 6 and 7 weights. None is renamed, so each two take turns.
  template <int kHalf>
  JBS_INLINE void MultiplyHalf(MatrixUnit& unit, const Bfloat16Tile* x, int64_t i) const {
    constexpr int kX = 4 + kHalf;
    unit.Load<kX>(x->values[kHalf * kSideDepth / 4], sizeof *x);
    unit.Load<6>(weights[i][kHalf][0], kBytes), unit.MultiplyAdd<0, kX, 6>();
    unit.Load<7>(weights[i][kHalf][1], kBytes), unit.MultiplyAdd<1, kX, 7>();
    unit.Load<6>(weights[i][kHalf][2], kBytes), unit.MultiplyAdd<2, kX, 6>();
    unit.Load<7>(weights[i][kHalf][3], kBytes), unit.MultiplyAdd<3, kX, 7>();
  }

  void Multiply(MatrixUnit& unit, const StripProduct& p, int64_t token, ChannelSums& sums) const {
    unit.Load<0>(sums + 0, sizeof sums), unit.Load<1>(sums + 1, sizeof sums);
    unit.Load<2>(sums + 2, sizeof sums), unit.Load<3>(sums + 3, sizeof sums);
    for (int64_t i = 0; i < tiles; ++i) {
      const Bfloat16Tile* x = p.X<Bfloat16Tile>(first_tile + i, token);
      MultiplyHalf<0>(unit, x, i), MultiplyHalf<1>(unit, x, i);
    }
    unit.Store<0>(sums + 0, sizeof sums), unit.Store<1>(sums + 1, sizeof sums);
    unit.Store<2>(sums + 2, sizeof sums), unit.Store<3>(sums + 3, sizeof sums);
  }
};

// The last matrix may have rows past the tokens. Their sums are dropped.
void MultiplyByMatrices(const StripProduct& p) {
  static_assert(kLanes == 16 && kTaskTokens % kMatrixTokens == 0);
  MatrixUnit unit;
  MatrixPanel panel;
  ChannelSums sums[kTaskTokens];
  std::memset(sums, 0, (p.tokens + kMatrixTokens - 1) / kMatrixTokens * kMatrixTokens * sizeof(ChannelSums));
  for (panel.first_tile = p.first_tile; panel.first_tile < p.end_tile; panel.first_tile += panel.kTiles) {
    panel.tiles = std::min<int64_t>(panel.kTiles, p.end_tile - panel.first_tile);
    WithDecoder(p.format.element, [&](auto decoder) { panel.Decode(p, decoder); });
    for (int64_t token = 0; token < p.tokens; token += kMatrixTokens) panel.Multiply(unit, p, token, sums[token]);
  }
  for (int64_t token = 0; token < p.tokens; ++token) {
    const float* from = reinterpret_cast<const float*>(sums[token]);
    for (int channel = 0; channel < kTileChannels; ++channel) p.sums[token][2 * channel] += from[channel];
  }
}
