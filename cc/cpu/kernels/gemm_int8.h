// Integer activations by E2M1 weights, exactly.
//
// It needs `FinishDots(sums, StartDots(sums, weights, x))`: for each lane, its sum plus the products of four quartets
// of unsigned bytes up to 24 and four of signed ones. A level adds the sums in whichever step suits it.

JBS_INLINE Words UnsignedQuartet(const uint8_t* codes, int quartet) {
  static_assert(IntegerHalf::kCodeOffset == 0x0c);
  return LookUp(Repeated(0x0f0e0d0c, 0x18141210, 0x090a0b0c, 0x00040608), Nibbles(codes, quartet));
}

JBS_INLINE Words Start(const Words* weights, const IntegerHalf& x) {
  Words codes[4];
  JBS_UNROLL
  for (int i = 0; i < 4; ++i) codes[i] = BroadcastPair(x.codes[i]);
  return StartDots(Ints(BroadcastPair(x.corrections)), weights, codes);
}
JBS_INLINE Ints Finish(Words started, const IntegerHalf& x) {
  return FinishDots(Ints(BroadcastPair(x.corrections)), started);
}

template <bool kHalvesShareScale>
JBS_INLINE Scales LoadScales(const StripProduct& p, const uint8_t* bytes, int lane) {
  return kHalvesShareScale ? LoadE8m0Scales(bytes, lane, p.format.scale_bias()) : LoadE4m3Scales(bytes, lane);
}

// Adds the dots that were started for each half.
template <bool kHalvesShareScale>
JBS_INLINE Floats AddScaled(Floats sum, const Words* started, const IntegerTile& x, const Floats* scales) {
  const Ints first = Finish(started[0], x.halves[0]), last = Finish(started[1], x.halves[1]);
  const Floats scaled = kHalvesShareScale ? __builtin_convertvector(first + last, Floats) * scales[0]
                                          : __builtin_convertvector(first, Floats) * scales[0] +
                                                __builtin_convertvector(last, Floats) * scales[1];
  return sum + scaled * Floats(BroadcastPair(x.halves[0].scales));
}

#include "cc/cpu/kernels/gemv_int8.h"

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
        scales[v] = LoadScales<kHalvesShareScale>(p, bytes, lane + v * kLanes);
        JBS_UNROLL
        for (int i = 0; i < kQuartets; ++i) weights[v][i] = UnsignedQuartet(tile + 4 * lane + v * kBytes, i);
      }

      const IntegerTile* x = p.X<IntegerTile>(index, 0);
      for (int64_t token = 0; token < p.tokens; ++token, ++x) {
        Words started[kVectors][2];
        JBS_UNROLL
        for (int half = 0; half < 2; ++half) {
          JBS_UNROLL
          for (int v = 0; v < kVectors; ++v) started[v][half] = Start(weights[v] + 4 * half, x->halves[half]);
        }
        JBS_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          float* to = p.sums[token] + lane + v * kLanes;
          Store(to, AddScaled<kHalvesShareScale>(LoadFloats(to), started[v], *x, scales[v].halves));
        }
      }
    }
  }
}

void MultiplyIntegers(const StripProduct& p) {
  if (p.form == Form::kDigits) return MultiplyDigits(p);
  const bool is_mx = p.format.scale_type == ScaleType::kE8m0;
  if (p.tokens == 1) return is_mx ? MultiplyIntegerToken<true>(p) : MultiplyIntegerToken<false>(p);
  is_mx ? MultiplyIntegerTiles<true>(p) : MultiplyIntegerTiles<false>(p);
}
