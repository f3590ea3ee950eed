// mxint8 activations by E2M1 weights, exactly, in integers. A few vectors of a tile stay in registers for all tokens.
//
// It needs `AddDots(sums, weights, x)`: for each lane, the products of four quartets of unsigned bytes up to 24 and
// four of signed ones.

template <bool kHalvesShareScale, bool kIsOneToken>
void MultiplyIntegerTiles(const StripProduct p) {
  constexpr int kVectors = kRegisters / 16;
  static_assert(IntegerTile::kCodeOffset == 0x0c);
  const Words table = Repeated(0x0f0e0d0c, 0x18141210, 0x090a0b0c, 0x00040608);
  for (int64_t index = p.first_tile; index < p.end_tile; ++index) {
    const uint8_t *tile = p.Tile(index), *bytes = tile + 4 * kPieceBytes;
    for (int lane = 0; lane < kTileLanes; lane += kVectors * kLanes) {
      Prefetch<4, kVectors * kLanes>(p.Tile(index + 2), lane);
      Words weights[kVectors][kQuartets];
      Scales scales[kVectors];
      JBS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        scales[v] = kHalvesShareScale ? LoadE8m0Scales(bytes, lane + v * kLanes, p.format.scale_bias())
                                      : LoadE4m3Scales(bytes, lane + v * kLanes);
        JBS_UNROLL
        for (int i = 0; i < kQuartets; ++i) weights[v][i] = LookUp(table, Nibbles(tile + 4 * lane + v * kBytes, i));
      }

      const IntegerTile* x = p.X<IntegerTile>(index, 0);
      for (int64_t token = 0; token < (kIsOneToken ? 1 : p.tokens); ++token, ++x) {
        Ints dots[kVectors][2];
        JBS_UNROLL
        for (int half = 0; half < 2; ++half) {
          Words codes[4];
          JBS_UNROLL
          for (int i = 0; i < 4; ++i) codes[i] = BroadcastPair(x->codes[4 * half + i]);
          const Ints correction = Ints(BroadcastPair(x->corrections[half]));
          JBS_UNROLL
          for (int v = 0; v < kVectors; ++v) dots[v][half] = AddDots(correction, weights[v] + 4 * half, codes);
        }
        JBS_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Floats* halves = scales[v].halves;
          const Floats sum = kHalvesShareScale ? __builtin_convertvector(dots[v][0] + dots[v][1], Floats) * halves[0]
                                               : __builtin_convertvector(dots[v][0], Floats) * halves[0] +
                                                     __builtin_convertvector(dots[v][1], Floats) * halves[1];
          float* to = p.sums[token] + lane + v * kLanes;
          Store(to, LoadFloats(to) + sum * Floats(BroadcastPair(x->scales)));
        }
      }
    }
  }
}

void MultiplyIntegers(const StripProduct& p) {
  const bool is_mx = p.format.scale_type == ScaleType::kE8m0;
  if (p.tokens == 1) return is_mx ? MultiplyIntegerTiles<true, true>(p) : MultiplyIntegerTiles<false, true>(p);
  is_mx ? MultiplyIntegerTiles<true, false>(p) : MultiplyIntegerTiles<false, false>(p);
}
