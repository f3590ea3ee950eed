// This header is the matmul for float32 activations. It holds the GEMV for small M, and `MatmulF32`, which chooses
// between that and the GEMM of gemm_panels.h.

// This `Step` of gemm_panels.h is one float32 multiply-add in each lane.
struct F32Step {
  using Tile = F32Tile;
  static constexpr int kStepK = 1;

  JBS_INLINE static Words Join(const Floats* values) { return Words(values[0]); }
  JBS_INLINE static Floats MultiplyAdd(Words a, Words b, Floats total) { return Floats(a) * Floats(b) + total; }
};

// Multiplies `kRows` rows of x by codes that are decoded in registers. Block scales multiply the partial sums, not the
// codes, so this is not safe for extreme activations.
template <int kRows, class Decoder>
void GemvF32(const MicrokernelArgs args, const Decoder decoder, int64_t first_row) {
  constexpr int kVectors = 4 / kRows;  // enough independent accumulators to hide a multiply-add's latency
  // The decoder's gain is divided out at the end, unless a large scale could overflow with it.
  constexpr float kEarlyGain = Decoder::kIsInteger ? Decoder::kGain : 1;
  for (int64_t k_tile = args.first_k_tile; k_tile < args.end_k_tile; ++k_tile) {
    // Load the tile's scales.
    const uint8_t* tile = args.Tile(k_tile);
    const F32Tile* x = args.X<F32Tile>(k_tile, first_row);
    TileScales<Decoder> scales;
    scales.Load(args, k_tile, 0, kTileLanes);
    for (int lane = 0; lane < kTileLanes; lane += kVectors * kLanes) {
      Prefetch<Decoder::kBits, kVectors * kLanes>(args.Tile(k_tile + 2), lane);
      Floats acc[kRows][kVectors] = {};
      for (int half = 0; half < 2; ++half) {
        // Decode one half of each side, and accumulate its unscaled products.
        const uint8_t* codes = tile + half * Decoder::kBits / 2 * kPlaneBytes + 4 * lane;
        JBS_UNROLL
        for (int k = 0; k < kSideK / 2; k += 4) {
          Words quartets[kVectors];
          JBS_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            quartets[v] = decoder.Quartet(codes + v * kBytes, k / 4, scales.ZeroPoints(lane + v * kLanes));
          }
          JBS_UNROLL
          for (int byte = 0; byte < 4; ++byte) {
            JBS_UNROLL
            for (int v = 0; v < kVectors; ++v) {
              const Floats value = decoder.Value(quartets[v], byte);
              JBS_UNROLL
              for (int row = 0; row < kRows; ++row) {
                acc[row][v] += value * Floats(BroadcastPair(x[row].values[half * kSideK / 2 + k + byte]));
              }
            }
          }
        }

        // Promote: scale the partial sums, and add them to the accumulators. Only E4M3 scales differ between halves.
        if (half == 0 && args.format.halves_share_scale()) continue;
        JBS_UNROLL
        for (int row = 0; row < kRows; ++row) {
          JBS_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            float* to = args.accumulators[first_row + row] + lane + v * kLanes;
            Store(to, LoadFloats(to) +
                          acc[row][v] * (1 / kEarlyGain) * LoadFloats(scales.halves[half] + lane + v * kLanes));
            acc[row][v] = Floats{};
          }
        }
      }
    }
  }

  // Divide out the rest of the decoder's gain.
  for (int row = 0; row < kRows; ++row) {
    for (float& total : args.accumulators[first_row + row]) total *= kEarlyGain / Decoder::kGain;
  }
}

void MatmulF32(const MicrokernelArgs& args) {
  if (args.m > kMaxGemvM || args.is_extreme) return GemmPanels<F32Step>(args);
  WithDecoder(args.format, [&](auto decoder) {
    for (int64_t first_row = 0; first_row + 2 <= args.m; first_row += 2) GemvF32<2>(args, decoder, first_row);
    if (args.m % 2) GemvF32<1>(args, decoder, args.m - 1);
  });
}
