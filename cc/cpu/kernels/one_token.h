// One token by E2M1 weights, exactly, in integers: an mxint8 token as it is, and a bfloat16 one as a few digits.
//
// Each half of a tile is multiplied first, in the order in which it lies, and then both meet the weight's scales.

constexpr int kHalfBytes = 2 * kPieceBytes;
using HalfSums = float[2][kTileLanes];

constexpr int kStepLanes = std::min(2 * kLanes, 16);  // up to a cache line of each piece

// A step through half a tile. It asks for as many bytes as it reads, from `kAhead` further on.
template <int kDigits, int kAhead, bool kAdds = false>
JBS_INLINE void MultiplyLanes(const uint8_t* codes, int first, const IntegerHalf* x, float* __restrict sums) {
  PrefetchBytes<8 * kStepLanes>(codes + kAhead + 8 * first);
  JBS_UNROLL
  for (int offset = 0; offset < kStepLanes; offset += kLanes) {
    const int lane = first + offset;
    Words weights[4];
    JBS_UNROLL
    for (int i = 0; i < 4; ++i) weights[i] = UnsignedQuartet(codes + 4 * lane, i);
    Floats sum = kAdds ? LoadFloats(sums + lane) : -Floats{};  // the compiler may skip adding to a negative zero
    JBS_UNROLL
    for (int i = 0; i < kDigits; ++i) {
      sum += __builtin_convertvector(Dot(weights, x[i]), Floats) * Floats(BroadcastPair(x[i].scales));
    }
    Store(sums + lane, sum);
  }
}

template <int kAhead>
JBS_INLINE void AddScaled(const StripProduct& p, const uint8_t* tile, const HalfSums& sums) {
  const uint8_t* bytes = tile + 2 * kHalfBytes;
  if (p.format.scale_type == ScaleType::kE8m0) {
    PrefetchBytes<kTileLanes>(bytes + kAhead);
    for (int lane = 0; lane < kTileLanes; lane += kLanes) {
      const Floats scale = LoadE8m0Scales(bytes, lane, p.format.scale_bias()).halves[0];
      float* to = p.sums[0] + lane;
      Store(to, LoadFloats(to) + (LoadFloats(sums[0] + lane) + LoadFloats(sums[1] + lane)) * scale);
    }
    return;
  }
  PrefetchBytes<2 * kTileLanes>(bytes + kAhead);
  for (int lane = 0; lane < kTileLanes; lane += kLanes) {
    const auto [scales] = LoadE4m3Scales(bytes, lane);
    float* to = p.sums[0] + lane;
    Store(to, LoadFloats(to) + LoadFloats(sums[0] + lane) * scales[0] + LoadFloats(sums[1] + lane) * scales[1]);
  }
}

// This is bound by memory, from which a core gets the most if it reads a few streams at once.
void MultiplyIntegerToken(const StripProduct p) {
  constexpr int kStreams = 3, kAhead = 1152;
  const int64_t length = (p.end_tile - p.first_tile + kStreams - 1) / kStreams;
  for (int64_t first = p.first_tile; first < p.first_tile + length; ++first) {
    const int streams = (p.end_tile - first + length - 1) / length;
    alignas(64) HalfSums sums[kStreams];
    for (int half = 0; half < 2; ++half) {
      for (int lane = 0; lane < kTileLanes; lane += kStepLanes) {
        JBS_UNROLL
        for (int stream = 0; stream < kStreams; ++stream) {
          if (stream >= streams) break;
          const int64_t index = first + stream * length;
          MultiplyLanes<1, kAhead>(p.Tile(index) + half * kHalfBytes, lane, p.X<IntegerTile>(index, 0)->halves + half,
                                   sums[stream][half]);
        }
      }
    }
    for (int stream = 0; stream < streams; ++stream) {
      AddScaled<kAhead>(p, p.Tile(first + stream * length), sums[stream]);
    }
  }
}

constexpr int kDigitsAhead = 4608;

template <int kDigits, bool kAdds = false>
JBS_INLINE void MultiplyHalf(const uint8_t* codes, const IntegerHalf* x, float* __restrict sums) {
  JBS_PRAGMA(GCC unroll 1)
  for (int lane = 0; lane < kTileLanes; lane += kStepLanes) {
    MultiplyLanes<kDigits, kDigitsAhead, kAdds>(codes, lane, x, sums);
  }
}

// This is bound by multiplication. Most halves have two or three digits, which share the decoding.
void MultiplyDigits(const StripProduct p) {
  for (int64_t index = p.first_tile; index < p.end_tile; ++index) {
    const DigitTile& x = *p.X<DigitTile>(index, 0);
    alignas(64) HalfSums sums;
    for (int half = 0; half < 2; ++half) {
      const uint8_t* codes = p.Tile(index) + half * kHalfBytes;
      const IntegerHalf* digits = x.digits[half];
      int done = 2 + x.counts[half] % 2;
      done == 2 ? MultiplyHalf<2>(codes, digits, sums[half]) : MultiplyHalf<3>(codes, digits, sums[half]);
      for (; done < x.counts[half]; done += 2) MultiplyHalf<2, true>(codes, digits + done, sums[half]);
    }
    AddScaled<kDigitsAhead>(p, p.Tile(index), sums);
  }
}
