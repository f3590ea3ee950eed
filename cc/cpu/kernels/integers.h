// Integer activations by E2M1 weights, exactly.
//
// It needs `AddDots(sums, weights, x)`: for each lane, the products of four quartets of unsigned bytes up to 24 and
// four of signed ones.

JBS_INLINE Words UnsignedQuartet(const uint8_t* codes, int quartet) {
  static_assert(IntegerHalf::kCodeOffset == 0x0c);
  return LookUp(Repeated(0x0f0e0d0c, 0x18141210, 0x090a0b0c, 0x00040608), Nibbles(codes, quartet));
}

JBS_INLINE Ints Dot(const Words* weights, const IntegerHalf& x) {
  Words codes[4];
  JBS_UNROLL
  for (int i = 0; i < 4; ++i) codes[i] = BroadcastPair(x.codes[i]);
  return AddDots(Ints(BroadcastPair(x.corrections)), weights, codes);
}

#include "cc/cpu/kernels/one_token.h"

// A few vectors of a tile stay in registers for all tokens.
template <bool kHalvesShareScale>
void MultiplyIntegerTiles(const StripProduct p) {
  constexpr int kVectors = kRegisters / 16;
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
        for (int i = 0; i < kQuartets; ++i) weights[v][i] = UnsignedQuartet(tile + 4 * lane + v * kBytes, i);
      }

      const IntegerTile* x = p.X<IntegerTile>(index, 0);
      for (int64_t token = 0; token < p.tokens; ++token, ++x) {
        Ints dots[kVectors][2];
        JBS_UNROLL
        for (int half = 0; half < 2; ++half) {
          JBS_UNROLL
          for (int v = 0; v < kVectors; ++v) dots[v][half] = Dot(weights[v] + 4 * half, x->halves[half]);
        }
        JBS_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Floats* halves = scales[v].halves;
          const Floats sum = kHalvesShareScale ? __builtin_convertvector(dots[v][0] + dots[v][1], Floats) * halves[0]
                                               : __builtin_convertvector(dots[v][0], Floats) * halves[0] +
                                                     __builtin_convertvector(dots[v][1], Floats) * halves[1];
          float* to = p.sums[token] + lane + v * kLanes;
          Store(to, LoadFloats(to) + sum * Floats(BroadcastPair(x->halves[0].scales)));
        }
      }
    }
  }
}

void MultiplyIntegers(const StripProduct& p) {
  if (p.form == Form::kDigits) return MultiplyDigits(p);
  if (p.tokens == 1) return MultiplyIntegerToken(p);
  p.format.scale_type == ScaleType::kE8m0 ? MultiplyIntegerTiles<true>(p) : MultiplyIntegerTiles<false>(p);
}
