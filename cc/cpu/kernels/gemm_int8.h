// This header is the matmul of int8 activations by E2M1 weights, whose dot products are exact in int32. It holds the
// GEMM, and `MatmulInt8`, which chooses between that and the GEMVs of gemv_int8.h.
//
// The ISA's file must first define a dot product in two steps. The result in each lane of
// `FinishDots(acc, StartDots(acc, weights, x))` is `acc` plus the dot product of four quartets of unsigned bytes, up to
// 24, with four quartets of signed bytes. An ISA adds `acc` in whichever step suits its instructions.

// Returns one quartet of each lane as unsigned bytes: twice each E2M1 value, plus `kCodeOffset`.
JBS_INLINE Words UnsignedQuartet(const uint8_t* codes, int quartet) {
  static_assert(Int8Half::kCodeOffset == 0x0c);
  return LookUp(Repeated(0x0f0e0d0c, 0x18141210, 0x090a0b0c, 0x00040608), Nibbles(codes, quartet));
}

// `Start` and `Finish` are the two steps of one half's dot product, corrected for `kCodeOffset`.
JBS_INLINE Words Start(const Words* weights, const Int8Half& x) {
  Words codes[4];
  JBS_UNROLL
  for (int i = 0; i < 4; ++i) codes[i] = BroadcastPair(x.codes[i]);
  return StartDots(Ints(BroadcastPair(x.corrections)), weights, codes);
}
JBS_INLINE Ints Finish(Words started, const Int8Half& x) {
  return FinishDots(Ints(BroadcastPair(x.corrections)), started);
}

template <bool kHalvesShareScale>
JBS_INLINE Scales LoadScales(const MicrokernelArgs& args, const uint8_t* bytes, int lane) {
  return kHalvesShareScale ? LoadE8m0Scales(bytes, lane, args.format.scale_bias()) : LoadE4m3Scales(bytes, lane);
}

// Finishes the dot products of both halves, applies the scales of the weight and of x, and adds the result to `total`.
template <bool kHalvesShareScale>
JBS_INLINE Floats AddScaled(Floats total, const Words* started, const Int8Tile& x, const Floats* scales) {
  const Ints first = Finish(started[0], x.halves[0]), last = Finish(started[1], x.halves[1]);
  const Floats scaled = kHalvesShareScale ? __builtin_convertvector(first + last, Floats) * scales[0]
                                          : __builtin_convertvector(first, Floats) * scales[0] +
                                                __builtin_convertvector(last, Floats) * scales[1];
  return total + scaled * Floats(BroadcastPair(x.halves[0].scales));
}

#include "cc/cpu/kernels/gemv_int8.h"

// Multiplies several rows of x. A few vectors of a tile are decoded once, and stay in registers for all the rows.
template <bool kHalvesShareScale>
void GemmInt8(const MicrokernelArgs args) {
  constexpr int kVectors = kRegisters / 16;
  for (int64_t k_tile = args.first_k_tile; k_tile < args.end_k_tile; ++k_tile) {
    const uint8_t *tile = args.Tile(k_tile), *bytes = tile + 4 * kPlaneBytes;
    for (int lane = 0; lane < kTileLanes; lane += kVectors * kLanes) {
      // Decode the weights and their scales into registers.
      Prefetch<4, kVectors * kLanes>(args.Tile(k_tile + 2), lane);
      Words weights[kVectors][kQuartets];
      Scales scales[kVectors];
      JBS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        scales[v] = LoadScales<kHalvesShareScale>(args, bytes, lane + v * kLanes);
        JBS_UNROLL
        for (int i = 0; i < kQuartets; ++i) weights[v][i] = UnsignedQuartet(tile + 4 * lane + v * kBytes, i);
      }

      const Int8Tile* x = args.X<Int8Tile>(k_tile, 0);
      for (int64_t row = 0; row < args.m; ++row, ++x) {
        // Start the row's dot products.
        Words started[kVectors][2];
        JBS_UNROLL
        for (int half = 0; half < 2; ++half) {
          JBS_UNROLL
          for (int v = 0; v < kVectors; ++v) started[v][half] = Start(weights[v] + 4 * half, x->halves[half]);
        }

        // Promote: finish them, scale them, and add them to the float32 accumulators.
        JBS_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          float* to = args.accumulators[row] + lane + v * kLanes;
          Store(to, AddScaled<kHalvesShareScale>(LoadFloats(to), started[v], *x, scales[v].halves));
        }
      }
    }
  }
}

void MatmulInt8(const MicrokernelArgs& args) {
  if (args.form == PackedForm::kDigits) return GemvDigits(args);
  const bool is_mx = args.format.scale_type == ScaleType::kE8m0;
  if (args.m == 1) return is_mx ? GemvInt8<true>(args) : GemvInt8<false>(args);
  is_mx ? GemmInt8<true>(args) : GemmInt8<false>(args);
}
