// Float activations.

struct FloatStep {
  using Tile = FloatTile;
  static constexpr int kDepth = 1;

  JBS_INLINE static Words Join(const Floats* values) { return Words(values[0]); }
  JBS_INLINE static Floats MultiplyAdd(Words a, Words b, Floats sum) { return Floats(a) * Floats(b) + sum; }
};

// A few tokens meet codes straight from registers, and scales apply to their sums, which stay `kGain` times too large.
template <int kTokens, class Decoder>
void MultiplyDirectly(const StripProduct p, const Decoder decoder, int64_t token) {
  constexpr int kVectors = 4 / kTokens;  // enough sums to hide a multiplication's latency
  for (int64_t index = p.first_tile; index < p.end_tile; ++index) {
    const uint8_t* tile = p.Tile(index);
    const FloatTile* x = p.X<FloatTile>(index, token);
    TileScales scales;
    scales.Load(p, index, 0, kTileLanes);
    for (int lane = 0; lane < kTileLanes; lane += kVectors * kLanes) {
      Prefetch<Decoder::kBits, kVectors * kLanes>(p.Tile(index + 2), lane);
      Floats sums[kTokens][kVectors] = {};
      for (int half = 0; half < 2; ++half) {
        const uint8_t* codes = tile + half * Decoder::kBits / 2 * kPieceBytes + 4 * lane;
        JBS_UNROLL
        for (int k = 0; k < kSideDepth / 2; k += 4) {
          Words quartets[kVectors];
          JBS_UNROLL
          for (int v = 0; v < kVectors; ++v) quartets[v] = decoder.Quartet(codes + v * kBytes, k / 4);
          JBS_UNROLL
          for (int byte = 0; byte < 4; ++byte) {
            JBS_UNROLL
            for (int v = 0; v < kVectors; ++v) {
              const Floats value = decoder.Value(quartets[v], byte);
              JBS_UNROLL
              for (int row = 0; row < kTokens; ++row) {
                sums[row][v] += value * Floats(BroadcastPair(x[row].values[half * kSideDepth / 2 + k + byte]));
              }
            }
          }
        }
        if (half == 0 && p.format.scale_type != ScaleType::kE4m3) continue;  // the other half has the same scale
        JBS_UNROLL
        for (int row = 0; row < kTokens; ++row) {
          JBS_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            float* to = p.sums[token + row] + lane + v * kLanes;
            Store(to, LoadFloats(to) + sums[row][v] * LoadFloats(scales.halves[half] + lane + v * kLanes));
            sums[row][v] = Floats{};
          }
        }
      }
    }
  }
  for (int row = 0; row < kTokens; ++row) {
    for (float& sum : p.sums[token + row]) sum *= 1 / Decoder::kGain;
  }
}

void MultiplyFloats(const StripProduct& p) {
  if (p.tokens > kDirectTokens || p.is_extreme) return MultiplyByPanels<FloatStep>(p);
  WithDecoder(p.format.element, [&](auto decoder) {
    for (int64_t token = 0; token + 2 <= p.tokens; token += 2) MultiplyDirectly<2>(p, decoder, token);
    if (p.tokens % 2) MultiplyDirectly<1>(p, decoder, p.tokens - 1);
  });
}
