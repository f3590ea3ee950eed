// Many tokens: a panel of a few vectors' weights is decoded into L1, and every token then passes over it.
//
// `Step` is what one multiplication takes: its `Tile` of activations, how many of K (`kDepth`), `Join` to put that many
// weights in a word, and `MultiplyAdd`.

constexpr int kPanelVectors = kRegisters / 8, kPanelTokens = 6;  // their sums take three quarters of the registers
constexpr int kPanelBytes = 16 << 10;

template <class Step>
struct Panel {
  static constexpr int kSteps = kSideDepth / Step::kDepth;
  static constexpr int kTiles = kPanelBytes / (kSteps * kPanelVectors * kBytes);

  Words weights[kTiles][kSteps][kPanelVectors];
  int64_t first_tile, tiles;
  int lane;

  template <class Decoder>
  void Decode(const StripProduct p, const Decoder decoder) {
    for (int64_t i = 0; i < tiles; ++i) {
      const uint8_t* tile = p.Tile(first_tile + i);
      Prefetch<Decoder::kBits, kPanelVectors * kLanes>(p.Tile(first_tile + i + kTiles), lane);
      TileScales scales;
      scales.Load(p, first_tile + i, lane, lane + kPanelVectors * kLanes);
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        JBS_UNROLL
        for (int index = 0; index < kQuartets; ++index) {
          const Words quartet = decoder.Quartet(tile + 4 * lane + vector * kBytes, index);
          Floats values[4];
          JBS_UNROLL
          for (int byte = 0; byte < 4; ++byte) {
            values[byte] = decoder.Value(quartet, byte) * (1 / Decoder::kGain) *
                           LoadFloats(scales.halves[index / 4] + lane + vector * kLanes);
          }
          JBS_UNROLL
          for (int k = 0; k < 4; k += Step::kDepth) {
            weights[i][(4 * index + k) / Step::kDepth][vector] = Step::Join(values + k);
          }
        }
      }
    }
  }

  template <int kTokens>
  void Multiply(const StripProduct& p, int64_t token) const {
    Floats sums[kTokens][kPanelVectors] = {};
    for (int64_t i = 0; i < tiles; ++i) {
      const auto* x = p.X<typename Step::Tile>(first_tile + i, token);
      JBS_PRAGMA(GCC unroll 4)
      for (int step = 0; step < kSteps; ++step) {
        JBS_UNROLL
        for (int row = 0; row < kTokens; ++row) {
          const Words pair = BroadcastPair(x[row].values[step]);
          JBS_UNROLL
          for (int vector = 0; vector < kPanelVectors; ++vector) {
            sums[row][vector] = Step::MultiplyAdd(weights[i][step][vector], pair, sums[row][vector]);
          }
        }
      }
    }
    JBS_UNROLL
    for (int row = 0; row < kTokens; ++row) {
      JBS_UNROLL
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        float* to = p.sums[token + row] + lane + vector * kLanes;
        Store(to, LoadFloats(to) + sums[row][vector]);
      }
    }
  }
};

template <class Step>
void MultiplyByPanels(const StripProduct& p) {
  Panel<Step> panel;
  for (panel.first_tile = p.first_tile; panel.first_tile < p.end_tile; panel.first_tile += panel.kTiles) {
    panel.tiles = std::min<int64_t>(panel.kTiles, p.end_tile - panel.first_tile);
    for (panel.lane = 0; panel.lane < 2 * p.channels; panel.lane += kPanelVectors * kLanes) {
      WithDecoder(p.format.element, [&](auto decoder) { panel.Decode(p, decoder); });
      int64_t token = 0;
      for (; token + kPanelTokens <= p.tokens; token += kPanelTokens) panel.template Multiply<kPanelTokens>(p, token);
      if (token + 4 <= p.tokens) panel.template Multiply<4>(p, token), token += 4;
      if (token + 2 <= p.tokens) panel.template Multiply<2>(p, token), token += 2;
      if (token < p.tokens) panel.template Multiply<1>(p, token);
    }
  }
}
