// One token by E2M1 weights, exactly, in integers: an mxint8 token as it is, and a bfloat16 one as a few digits.
//
// A first pass reads codes in the order in which they lie and starts their dots, and a second finishes and scales
// those. In one pass, a core's scheduler fills up with the long chain from a load to a float.

constexpr int kHalfBytes = 2 * kPlaneBytes, kTileVectors = kTileLanes / kLanes;
using StartedHalf = Words[kTileVectors];

// For as many bytes as are being read at `from`. L2 can wait for more lines at once than L1, so it is asked first.
template <int kLength, int kAhead>
JBS_INLINE void ReadAhead(const uint8_t* from) {
  PrefetchBytes<kLength, Cache::kL2>(from + kAhead);
  PrefetchBytes<kLength>(from + 1152);
}

// A vector of half a tile, for each digit.
template <int kDigits, int kAhead>
JBS_INLINE void StartVector(const uint8_t* codes, int vector, const Int8Half* x, StartedHalf* __restrict started) {
  ReadAhead<2 * kBytes, kAhead>(codes + 2 * kBytes * vector);
  Words weights[4];
  JBS_UNROLL
  for (int i = 0; i < 4; ++i) weights[i] = UnsignedQuartet(codes + kBytes * vector, i);
  JBS_UNROLL
  for (int i = 0; i < kDigits; ++i) started[i][vector] = Start(weights, x[i]);
}

// Calls `visit(vector, scales)` for each vector of a tile.
template <bool kHalvesShareScale, int kAhead>
JBS_INLINE void ForEachScale(const MicrokernelArgs& args, int64_t k_tile, auto visit) {
  const uint8_t* bytes = args.Tile(k_tile) + 2 * kHalfBytes;
  ReadAhead<kTileLanes*(kHalvesShareScale ? 1 : 2), kAhead>(bytes);
  JBS_PRAGMA(GCC unroll 2)
  for (int vector = 0; vector < kTileVectors; ++vector) {
    float* to = args.accumulators[0] + vector * kLanes;
    Store(to, visit(vector, LoadScales<kHalvesShareScale>(args, bytes, vector * kLanes), LoadFloats(to)));
  }
}

// This is bound by memory, from which a core gets the most if it reads a few streams at once.
template <bool kHalvesShareScale>
void GemvInt8(const MicrokernelArgs args) {
  constexpr int kStreams = 3, kAhead = 2304;
  const int64_t length = (args.end_k_tile - args.first_k_tile + kStreams - 1) / kStreams;
  for (int64_t first = args.first_k_tile; first < args.first_k_tile + length; ++first) {
    const int streams = (args.end_k_tile - first + length - 1) / length;
    StartedHalf started[kStreams][2];
    for (int half = 0; half < 2; ++half) {
      JBS_PRAGMA(GCC unroll 1)
      for (int vector = 0; vector < kTileVectors; ++vector) {
        JBS_UNROLL
        for (int stream = 0; stream < kStreams; ++stream) {
          if (stream >= streams) break;
          const int64_t k_tile = first + stream * length;
          StartVector<1, kAhead>(args.Tile(k_tile) + half * kHalfBytes, vector,
                                 args.X<Int8Tile>(k_tile, 0)->halves + half, started[stream] + half);
        }
      }
    }
    JBS_PRAGMA(GCC unroll 1)
    for (int stream = 0; stream < streams; ++stream) {
      const Int8Tile x = *args.X<Int8Tile>(first + stream * length, 0);
      ForEachScale<kHalvesShareScale, kAhead>(
          args, first + stream * length, [&](int vector, Scales scales, Floats total) {
            const Words halves[] = {started[stream][0][vector], started[stream][1][vector]};
            return AddScaled<kHalvesShareScale>(total, halves, x, scales.halves);
          });
    }
  }
}

constexpr int kDigitsAhead = 4608;

template <int kDigits, bool kAdds = false>
JBS_INLINE void MultiplyHalf(const uint8_t* codes, const Int8Half* x, Floats* __restrict acc) {
  StartedHalf started[kDigits];
  JBS_PRAGMA(GCC unroll 1)
  for (int vector = 0; vector < kTileVectors; ++vector) StartVector<kDigits, kDigitsAhead>(codes, vector, x, started);
  JBS_PRAGMA(GCC unroll 2)
  for (int vector = 0; vector < kTileVectors; ++vector) {
    Floats total = kAdds ? acc[vector] : -Floats{};  // the compiler may skip adding to a negative zero
    JBS_UNROLL
    for (int i = 0; i < kDigits; ++i) {
      total += __builtin_convertvector(Finish(started[i][vector], x[i]), Floats) * Floats(BroadcastPair(x[i].scales));
    }
    acc[vector] = total;
  }
}

// This is bound by multiplication. Most halves have two or three digits, which share the decoding.
void GemvDigits(const MicrokernelArgs args) {
  for (int64_t k_tile = args.first_k_tile; k_tile < args.end_k_tile; ++k_tile) {
    const DigitTile& x = *args.X<DigitTile>(k_tile, 0);
    Floats acc[2][kTileVectors];
    JBS_PRAGMA(GCC unroll 1)
    for (int half = 0; half < 2; ++half) {
      const uint8_t* codes = args.Tile(k_tile) + half * kHalfBytes;
      const Int8Half* digits = x.digits[half];
      int done = 2 + x.counts[half] % 2;
      done == 2 ? MultiplyHalf<2>(codes, digits, acc[half]) : MultiplyHalf<3>(codes, digits, acc[half]);
      for (; done < x.counts[half]; done += 2) MultiplyHalf<2, true>(codes, digits + done, acc[half]);
    }
    const auto add = [&](int vector, Scales scales, Floats total) {
      return total + acc[0][vector] * scales.halves[0] + acc[1][vector] * scales.halves[1];
    };
    args.format.scale_type == ScaleType::kE8m0 ? ForEachScale<true, kDigitsAhead>(args, k_tile, add)
                                               : ForEachScale<false, kDigitsAhead>(args, k_tile, add);
  }
}
