// This header is the GEMM for float32 or bfloat16 activations. As in BLIS, a panel of the weight, a few vectors wide,
// is decoded into L1, and a register-blocked microkernel then passes every row of x over it.
//
// A `Step` describes one multiply-add instruction:
//
// - `Tile` is the packed form of x that it reads.
// - `kStepK` is how many values of K it takes in each lane.
// - `Join` packs that many decoded weights into a word.
// - `MultiplyAdd` is the instruction.

// The microkernel's accumulators take three quarters of the registers.
constexpr int kPanelVectors = kRegisters / 8, kMicrokernelM = 6;
constexpr int kPanelBytes = 16 << 10;

template <class Step>
struct Panel {
  static constexpr int kSteps = kSideK / Step::kStepK;
  static constexpr int kMaxKTiles = kPanelBytes / (kSteps * kPanelVectors * kBytes);

  Words weights[kMaxKTiles][kSteps][kPanelVectors];
  int64_t first_k_tile, k_tiles;
  int lane;  // the panel's first lane within a tile

  // Fills `weights` with the panel's decoded and scaled values.
  template <class Decoder>
  void Decode(const MicrokernelArgs args, const Decoder decoder) {
    for (int64_t i = 0; i < k_tiles; ++i) {
      // Prefetch the next panel's tile, and load this tile's scales.
      const uint8_t* tile = args.Tile(first_k_tile + i);
      Prefetch<Decoder::kBits, kPanelVectors * kLanes>(args.Tile(first_k_tile + i + kMaxKTiles), lane);
      TileScales<Decoder> scales;
      scales.Load(args, first_k_tile + i, lane, lane + kPanelVectors * kLanes);

      // Decode and scale each quartet, and store it in the order in which `Multiply` reads.
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        const Words zero_points = scales.ZeroPoints(lane + vector * kLanes);
        JBS_UNROLL
        for (int q = 0; q < kQuartets; ++q) {
          const Words quartet = decoder.Quartet(tile + 4 * lane + vector * kBytes, q, zero_points);
          const Floats scale = LoadFloats(scales.halves[q / 4] + lane + vector * kLanes);
          Floats values[4];
          JBS_UNROLL
          for (int byte = 0; byte < 4; ++byte) {
            values[byte] = ScaledValue<kSame<typename Step::Tile, Bf16Tile>>(decoder, quartet, byte, scale);
          }
          JBS_UNROLL
          for (int k = 0; k < 4; k += Step::kStepK) {
            weights[i][(4 * q + k) / Step::kStepK][vector] = Step::Join(values + k);
          }
        }
      }
    }
  }

  // This is the microkernel. It multiplies `kRows` rows of x by the panel.
  template <int kRows>
  void Multiply(const MicrokernelArgs& args, int64_t first_row) const {
    // Mainloop: broadcast each row's pair of activations, and accumulate in registers.
    Floats acc[kRows][kPanelVectors] = {};
    for (int64_t i = 0; i < k_tiles; ++i) {
      const auto* x = args.X<typename Step::Tile>(first_k_tile + i, first_row);
      JBS_PRAGMA(GCC unroll 4)
      for (int step = 0; step < kSteps; ++step) {
        JBS_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const Words pair = BroadcastPair(x[row].values[step]);
          JBS_UNROLL
          for (int vector = 0; vector < kPanelVectors; ++vector) {
            acc[row][vector] = Step::MultiplyAdd(weights[i][step][vector], pair, acc[row][vector]);
          }
        }
      }
    }

    // Add the registers to the block's accumulators.
    JBS_UNROLL
    for (int row = 0; row < kRows; ++row) {
      JBS_UNROLL
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        float* to = args.accumulators[first_row + row] + lane + vector * kLanes;
        Store(to, LoadFloats(to) + acc[row][vector]);
      }
    }
  }
};

template <class Step>
void GemmPanels(const MicrokernelArgs& args) {
  Panel<Step> panel;
  for (panel.first_k_tile = args.first_k_tile; panel.first_k_tile < args.end_k_tile;
       panel.first_k_tile += panel.kMaxKTiles) {
    panel.k_tiles = std::min<int64_t>(panel.kMaxKTiles, args.end_k_tile - panel.first_k_tile);
    for (panel.lane = 0; panel.lane < 2 * args.n; panel.lane += kPanelVectors * kLanes) {
      // Decode the panel.
      WithDecoder(args.format, [&](auto decoder) { panel.Decode(args, decoder); });

      // Multiply it by `kMicrokernelM` rows at a time, and then by the rows that remain.
      int64_t first_row = 0;
      for (; first_row + kMicrokernelM <= args.m; first_row += kMicrokernelM) {
        panel.template Multiply<kMicrokernelM>(args, first_row);
      }
      if (first_row + 4 <= args.m) {
        panel.template Multiply<4>(args, first_row);
        first_row += 4;
      }
      if (first_row + 2 <= args.m) {
        panel.template Multiply<2>(args, first_row);
        first_row += 2;
      }
      if (first_row < args.m) panel.template Multiply<1>(args, first_row);
    }
  }
}
