// This header holds the GEMVs of one row of x by 4-bit weights, whose dot products are exact in int32. `GemvInt8` takes
// an mxint8 row, and `GemvDigits` a bfloat16 row that was split into digits (see `DigitTile`).
//
// Both work in two passes. The first reads the codes in memory order and starts their dot products, and the second
// finishes and scales them. In a single pass, the long dependency chain from a load to a float would fill the core's
// scheduler.

constexpr int kHalfBytes = 2 * kPlaneBytes, kTileVectors = kTileLanes / kLanes;
using StartedHalf = Words[kTileVectors];

// Prefetches `kLength` bytes for a reader that is now at `from`. L2 can have more misses in flight than L1, so it is
// asked first, from further ahead.
template <int kLength, int kAhead>
JBS_INLINE void ReadAhead(const uint8_t* from) {
  PrefetchBytes<kLength, Cache::kL2>(from + kAhead);
  PrefetchBytes<kLength>(from + 1152);
}

// Decodes one vector of half a tile, and starts its dot product with each of `kDigits` digits.
template <class Decoder, int kDigits, int kAhead>
JBS_INLINE void StartVector(const WeightFormat& format, const uint8_t* tile, int half, int vector, const Int8Half* x,
                            StartedHalf* __restrict started) {
  const uint8_t* codes = tile + half * kHalfBytes;
  ReadAhead<2 * kBytes, kAhead>(codes + 2 * kBytes * vector);
  Words weights[4];
  Decoder::template Decode<4>(format, codes, tile + 2 * kHalfBytes, vector * kLanes, weights);
  JBS_UNROLL
  for (int i = 0; i < kDigits; ++i) started[i][vector] = Start(weights, x[i]);
}

// Replaces each vector of the accumulators with `visit(vector, scales, accumulators)`, under one tile's scales.
template <class Decoder, int kAhead>
JBS_INLINE void ForEachScale(const MicrokernelArgs& args, int64_t k_tile, auto visit) {
  const uint8_t* bytes = args.Tile(k_tile) + 2 * kHalfBytes;
  ReadAhead<Decoder::kMaxBytes, kAhead>(bytes);
  JBS_PRAGMA(GCC unroll 2)
  for (int vector = 0; vector < kTileVectors; ++vector) {
    float* to = args.accumulators[0] + vector * kLanes;
    Store(to, visit(vector, Decoder::LoadScales(args.format, bytes, vector * kLanes), LoadFloats(to)));
  }
}

// Multiplies one mxint8 row. Memory bandwidth is the limit, and a core gets the most from reading a few streams at
// once. So the K tiles are cut into `kStreams` ranges, which advance together.
template <class Decoder>
void GemvInt8(const MicrokernelArgs args) {
  constexpr int kStreams = 3, kAhead = 2304;
  const int64_t length = (args.end_k_tile - args.first_k_tile + kStreams - 1) / kStreams;
  for (int64_t first = args.first_k_tile; first < args.first_k_tile + length; ++first) {
    const int streams = (args.end_k_tile - first + length - 1) / length;

    // First pass: decode one tile of each stream, and start its dot products.
    StartedHalf started[kStreams][2];
    for (int half = 0; half < 2; ++half) {
      JBS_PRAGMA(GCC unroll 1)
      for (int vector = 0; vector < kTileVectors; ++vector) {
        JBS_UNROLL
        for (int stream = 0; stream < kStreams; ++stream) {
          if (stream >= streams) break;
          const int64_t k_tile = first + stream * length;
          StartVector<Decoder, 1, kAhead>(args.format, args.Tile(k_tile), half, vector,
                                          args.X<Int8Tile>(k_tile, 0)->halves + half, started[stream] + half);
        }
      }
    }

    // Second pass: finish them, scale them, and add them to the accumulators.
    JBS_PRAGMA(GCC unroll 1)
    for (int stream = 0; stream < streams; ++stream) {
      const Int8Tile x = *args.X<Int8Tile>(first + stream * length, 0);
      ForEachScale<Decoder, kAhead>(args, first + stream * length, [&](int vector, Scales scales, Floats total) {
        const Words halves[] = {started[stream][0][vector], started[stream][1][vector]};
        return AddScaled<Decoder::kHalvesShareScale>(total, halves, x, scales.halves);
      });
    }
  }
}

constexpr int kDigitsAhead = 4608;  // the prefetch distance into L2, in bytes

// Multiplies half a tile by `kDigits` digits, under their scales. The result replaces `acc`, or with `kAdds` is added
// to it.
template <class Decoder, int kDigits, bool kAdds = false>
JBS_INLINE void MultiplyHalf(const WeightFormat& format, const uint8_t* tile, int half, const Int8Half* x,
                             Floats* __restrict acc) {
  // First pass: decode, and start the dot products.
  StartedHalf started[kDigits];
  JBS_PRAGMA(GCC unroll 1)
  for (int vector = 0; vector < kTileVectors; ++vector) {
    StartVector<Decoder, kDigits, kDigitsAhead>(format, tile, half, vector, x, started);
  }

  // Second pass: finish them, and add up the digits.
  JBS_PRAGMA(GCC unroll 2)
  for (int vector = 0; vector < kTileVectors; ++vector) {
    Floats total = kAdds ? acc[vector] : -Floats{};  // the compiler may drop an addition to negative zero
    JBS_UNROLL
    for (int i = 0; i < kDigits; ++i) {
      total += __builtin_convertvector(Finish(started[i][vector], x[i]), Floats) * Floats(BroadcastPair(x[i].scales));
    }
    acc[vector] = total;
  }
}

// Multiplies one row of digits. Arithmetic is the limit. Most halves have two or three digits, which share one decoding
// of the weights.
template <class Decoder>
void GemvDigits(const MicrokernelArgs args) {
  for (int64_t k_tile = args.first_k_tile; k_tile < args.end_k_tile; ++k_tile) {
    const uint8_t* tile = args.Tile(k_tile);
    const DigitTile& x = *args.X<DigitTile>(k_tile, 0);

    // Multiply each half by its digits: two or three at first, and then two at a time.
    Floats acc[2][kTileVectors];
    JBS_PRAGMA(GCC unroll 1)
    for (int half = 0; half < 2; ++half) {
      const Int8Half* digits = x.digits[half];
      int done = 2 + x.counts[half] % 2;
      done == 2 ? MultiplyHalf<Decoder, 2>(args.format, tile, half, digits, acc[half])
                : MultiplyHalf<Decoder, 3>(args.format, tile, half, digits, acc[half]);
      for (; done < x.counts[half]; done += 2) {
        MultiplyHalf<Decoder, 2, true>(args.format, tile, half, digits + done, acc[half]);
      }
    }

    // Promote: apply the weight's scales, and add to the accumulators.
    ForEachScale<Decoder, kDigitsAhead>(args, k_tile, [&](int vector, Scales scales, Floats total) {
      return total + acc[0][vector] * scales.halves[0] + acc[1][vector] * scales.halves[1];
    });
  }
}
