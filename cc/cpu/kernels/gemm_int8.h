// This header is the matmul of int8 activations by 4-bit weights, whose dot products are exact in int32. It holds the
// GEMM, and `MatmulInt8`, which chooses between that and the GEMVs of gemv_int8.h.
//
// The ISA's file must first define a dot product in two steps. The result in each lane of
// `FinishDots(acc, StartDots(acc, weights, x))` is `acc` plus the dot product of four quartets of unsigned bytes, up to
// 30, with four quartets of signed bytes. An ISA adds `acc` in whichever step suits its instructions.

// `Start` and `Finish` are the two steps of one half's dot product, corrected for the weight's `code_offset`.
JBS_INLINE Words Start(const Words* weights, const Int8Half& x) {
  Words codes[4];
  JBS_UNROLL
  for (int i = 0; i < 4; ++i) codes[i] = BroadcastPair(x.codes[i]);
  return StartDots(Ints(BroadcastPair(x.corrections)), weights, codes);
}
JBS_INLINE Ints Finish(Words started, const Int8Half& x) {
  return FinishDots(Ints(BroadcastPair(x.corrections)), started);
}

// Finishes the dot products of both halves, applies the scales of the weight and of x, and adds the result to `total`.
template <bool kHalvesShareScale>
JBS_INLINE Floats AddScaled(Floats total, const Words* started, const Int8Tile& x, const Floats* scales) {
  const Ints first = Finish(started[0], x.halves[0]);
  const Ints last = kHalvesShareScale ? FinishDots(Ints{}, started[1]) : Finish(started[1], x.halves[1]);
  const Floats x_scales = Floats(BroadcastPair(x.halves[0].scales));
  // The scale of x comes first, since packing has bounded it, and an integer weight's may have any size.
  if (kHalvesShareScale) return total + __builtin_convertvector(first + last, Floats) * x_scales * scales[0];
  const Floats scaled =
      __builtin_convertvector(first, Floats) * scales[0] + __builtin_convertvector(last, Floats) * scales[1];
  return total + scaled * x_scales;
}

#include "cc/cpu/kernels/gemv_int8.h"

// Multiplies several rows of x. Two vectors of a tile are decoded once, and serve all the rows.
template <class Decoder>
void GemmInt8(const MicrokernelArgs args) {
  constexpr int kVectors = 2;  // even if some spill: sharing each broadcast of x saves more loads than that costs
  for (int64_t k_tile = args.first_k_tile; k_tile < args.end_k_tile; ++k_tile) {
    const uint8_t *tile = args.Tile(k_tile), *bytes = tile + 4 * kPlaneBytes;
    for (int lane = 0; lane < kTileLanes; lane += kVectors * kLanes) {
      // Decode the weights and their scales.
      Prefetch<4, kVectors * kLanes>(args.Tile(k_tile + 2), lane);
      Words weights[kVectors][kQuartets];
      Scales scales[kVectors];
      JBS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        scales[v] = Decoder::LoadScales(args.format, bytes, lane + v * kLanes);
        Decoder::template Decode<kQuartets>(args.format, tile, bytes, lane + v * kLanes, weights[v]);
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
          Store(to, AddScaled<Decoder::kHalvesShareScale>(LoadFloats(to), started[v], *x, scales[v].halves));
        }
      }
    }
  }
}

void MatmulInt8(const MicrokernelArgs& args) {
  WithByteDecoder(args.format, [&]<class Decoder>(Decoder) {
    if (args.form == PackedForm::kDigits) return GemvDigits<Decoder>(args);
    args.m == 1 ? GemvInt8<Decoder>(args) : GemmInt8<Decoder>(args);
  });
}
