// Many bfloat16 tokens on a `MatrixUnit`: 32 channels of a few tiles are decoded into L1, and 32 tokens at a time pass
// over them.
//
// A column of a matrix must meet the same activations as the others, so a channel's two lanes go to neighbouring rows.
// That takes `OneSide(low, high, side)`: every other lane of two vectors. `LoadToFirstSide` spreads sums out again.

// Brings the next panel's tiles into L2, a few lines at each step of this one, so that memory is never idle.
class Lookahead {
 public:
  Lookahead(const uint8_t* start, int64_t bytes, int64_t steps)
      : next_(start), end_(start + bytes), lines_(bytes / 64 / steps + 1) {}

  JBS_INLINE void Step() {
    for (int line = 0; line < lines_ && next_ < end_; ++line, next_ += 64) PrefetchBytes<64, Cache::kL2>(next_);
  }

 private:
  const uint8_t *next_, *end_;
  int lines_;
};

struct MatrixPanel {
  static constexpr int kTiles = 8, kChannels = 2 * kLanes;
  using Sums = float[kChannels];

  // By tile, half of a side and sixteen channels. The rows are in the order of a `Bfloat16Tile`.
  Words weights[kTiles][2][2][kSideDepth / 4][2];
  int64_t first_tile, tiles;
  int channel;

  template <class Decoder>
  void Decode(const StripProduct p, const Decoder decoder, Lookahead& ahead) {
    for (int64_t i = 0; i < tiles; ++i) {
      TileScales scales;
      scales.Load(p, first_tile + i, 2 * channel, 2 * (channel + kChannels));
      JBS_PRAGMA(GCC unroll 1)
      for (int step = 0; step < 4; ++step) {
        const int half = step / 2, column = step % 2, lane = 2 * (channel + column * kLanes);
        const uint8_t* codes = p.Tile(first_tile + i) + half * Decoder::kBits / 2 * kPieceBytes + 4 * lane;
        ahead.Step();
        DecodeMatrix(decoder, codes, scales.halves[half] + lane, weights[i][half][column]);
      }
    }
  }

  JBS_INLINE static void DecodeMatrix(const auto& decoder, const uint8_t* __restrict codes,
                                      const float* __restrict scales, Words (*__restrict rows)[2]) {
    JBS_UNROLL
    for (int side = 0; side < 2; ++side) {
      const Floats scale = Floats(OneSide(LoadWords(scales), LoadWords(scales + kLanes), side));
      JBS_UNROLL
      for (int index = 0; index < kQuartets / 2; ++index) {
        const Words quartet = OneSide(decoder.Quartet(codes, index), decoder.Quartet(codes + kBytes, index), side);
        Floats values[4];
        JBS_UNROLL
        for (int byte = 0; byte < 4; ++byte) values[byte] = decoder.Value(quartet, byte) * (1 / decoder.kGain) * scale;
        rows[2 * index][side] = JoinBfloat16(values), rows[2 * index + 1][side] = JoinBfloat16(values + 2);
      }
    }
  }

  // Registers 0 to 3 hold sums, 4 and 5 activations, and 6 and 7 weights. None is renamed, so a load waits for the last
  // use of its register: each must serve two products to keep the unit busy.
  template <bool kHasTwoRows>
  void Multiply(MatrixUnit& unit, const StripProduct& p, int64_t token, Sums* sums, Lookahead& ahead) const {
    Sums* below = sums + kMatrixTokens;
    unit.Load<0>(*sums, sizeof(Sums)), unit.Load<1>(*sums + kLanes, sizeof(Sums));
    if (kHasTwoRows) unit.Load<2>(*below, sizeof(Sums)), unit.Load<3>(*below + kLanes, sizeof(Sums));
    const int64_t stride = p.x_stride;
    const Bfloat16Tile* x = p.X<Bfloat16Tile>(first_tile, token);
    for (int64_t i = 0; i < tiles; ++i, x += stride) {
      for (int half = 0; half < 2; ++half) {
        const int k = half * kSideDepth / 4;
        unit.Stream<4>(x->values[k], sizeof *x);
        unit.Load<6>(weights[i][half][0], kBytes), unit.MultiplyAdd<0, 4, 6>();
        unit.Load<7>(weights[i][half][1], kBytes), unit.MultiplyAdd<1, 4, 7>();
        if (kHasTwoRows) {
          unit.Stream<5>(x[kMatrixTokens].values[k], sizeof *x);
          unit.MultiplyAdd<2, 5, 6>(), unit.MultiplyAdd<3, 5, 7>();
        }
        ahead.Step();
      }
    }
    unit.Store<0>(*sums, sizeof(Sums)), unit.Store<1>(*sums + kLanes, sizeof(Sums));
    if (kHasTwoRows) unit.Store<2>(*below, sizeof(Sums)), unit.Store<3>(*below + kLanes, sizeof(Sums));
  }
};

// The last matrix may have rows past the tokens. Their sums are dropped.
void MultiplyByMatrices(const StripProduct& p) {
  constexpr int kPassTokens = 2 * kMatrixTokens, kChannels = MatrixPanel::kChannels;
  static_assert(kLanes == 16 && kTaskTokens % kPassTokens == 0);
  const int passes = (p.tokens + kPassTokens - 1) / kPassTokens;
  MatrixUnit unit;
  MatrixPanel panel;
  alignas(64) MatrixPanel::Sums sums[kTileChannels / kChannels][kTaskTokens];
  for (auto& each : sums) std::memset(each, 0, passes * kPassTokens * sizeof *each);
  for (panel.first_tile = p.first_tile; panel.first_tile < p.end_tile; panel.first_tile += panel.kTiles) {
    panel.tiles = std::min<int64_t>(panel.kTiles, p.end_tile - panel.first_tile);
    const int64_t steps = panel.tiles * std::size(sums) * (4 + 2 * passes);
    Lookahead ahead(p.Tile(panel.first_tile + panel.tiles), panel.tiles * p.format.tile_bytes(), steps);
    for (panel.channel = 0; panel.channel < p.channels; panel.channel += kChannels) {
      WithDecoder(p.format.element, [&](auto decoder) { panel.Decode(p, decoder, ahead); });
      for (int64_t token = 0; token < p.tokens; token += kPassTokens) {
        MatrixPanel::Sums* to = sums[panel.channel / kChannels] + token;
        token + kMatrixTokens < p.tokens ? panel.Multiply<true>(unit, p, token, to, ahead)
                                         : panel.Multiply<false>(unit, p, token, to, ahead);
      }
    }
  }
  for (int64_t token = 0; token < p.tokens; ++token) {
    for (int channel = 0; channel < kTileChannels; channel += kLanes / 2) {
      float* to = p.sums[token] + 2 * channel;
      Store(to, LoadFloats(to) + LoadToFirstSide(sums[channel / kChannels][token] + channel % kChannels));
    }
  }
}
