// This header is the GEMM for bfloat16 activations on AMX. A panel of 32 columns by a few K tiles is decoded into L1,
// and x passes over it 32 rows at a time.
//
// All columns of an AMX tile multiply the same activations, so the two sides of a weight's column cannot stay in
// adjacent lanes: they go to adjacent rows of the AMX tile. The ISA's file must first define `OneSide`, which separates
// the sides, `LoadToFirstSide`, which puts the results back in lane order, and `JoinBfloat16`.

// A `Lookahead` prefetches the next panel's tiles into L2, a few cache lines at each step of the current panel, so that
// memory is never idle.
class Lookahead {
 public:
  Lookahead(const uint8_t* start, int64_t bytes, int64_t steps)
      : next_(start), end_(start + bytes), lines_(bytes / 64 / steps + 1) {}

  JBS_INLINE void Step() {
    for (int line = 0; line < lines_ && next_ < end_; ++line, next_ += 64) PrefetchBytes<64, Cache::kL2>(next_);
  }

 private:
  const uint8_t *next_, *end_;
  int lines_;
};

struct AmxPanel {
  static constexpr int kMaxKTiles = 8, kPanelN = 2 * kLanes;
  using AccumulatorRow = float[kPanelN];

  // The weights are indexed by K tile, half and group of 16 columns. Each entry is one AMX tile, whose rows are in the
  // order of a `Bf16Tile`.
  Words weights[kMaxKTiles][2][2][kSideK / 4][2];
  int64_t first_k_tile, k_tiles;
  int first_column;

  // Fills `weights` with the panel's decoded and scaled values.
  template <class Decoder>
  void Decode(const MicrokernelArgs args, const Decoder decoder, Lookahead& ahead) {
    for (int64_t i = 0; i < k_tiles; ++i) {
      TileScales<Decoder> scales;
      scales.Load(args, first_k_tile + i, 2 * first_column, 2 * (first_column + kPanelN));
      JBS_PRAGMA(GCC unroll 1)
      for (int step = 0; step < 4; ++step) {
        const int half = step / 2, n_half = step % 2, lane = 2 * (first_column + n_half * kLanes);
        const uint8_t* codes = args.Tile(first_k_tile + i) + half * Decoder::kBits / 2 * kPlaneBytes + 4 * lane;
        ahead.Step();
        const Words zero_points[] = {scales.ZeroPoints(lane), scales.ZeroPoints(lane + kLanes)};
        DecodeAmxTile(decoder, codes, scales.halves[half] + lane, zero_points, weights[i][half][n_half]);
      }
    }
  }

  JBS_INLINE static void DecodeAmxTile(const auto& decoder, const uint8_t* __restrict codes,
                                       const float* __restrict scales, const Words* zero_points,
                                       Words (*__restrict rows)[2]) {
    JBS_UNROLL
    for (int side = 0; side < 2; ++side) {
      const Floats scale = Floats(OneSide(LoadWords(scales), LoadWords(scales + kLanes), side));
      JBS_UNROLL
      for (int q = 0; q < kQuartets / 2; ++q) {
        const Words quartet = OneSide(decoder.Quartet(codes, q, zero_points[0]),
                                      decoder.Quartet(codes + kBytes, q, zero_points[1]), side);
        Floats values[4];
        JBS_UNROLL
        for (int byte = 0; byte < 4; ++byte) values[byte] = ScaledValue<true>(decoder, quartet, byte, scale);
        rows[2 * q][side] = JoinBfloat16(values);
        rows[2 * q + 1][side] = JoinBfloat16(values + 2);
      }
    }
  }

  // This is the microkernel. It multiplies 16 rows of x by the panel, or 32 with `kHasTwoTiles`.
  //
  // Tile registers 0 to 3 hold accumulators, 4 and 5 activations, and 6 and 7 weights. The CPU does not rename them, so
  // a load waits for the last use of its register. Each load must therefore feed two multiplications to keep the unit
  // busy.
  template <bool kHasTwoTiles>
  void Multiply(AmxUnit& amx, const MicrokernelArgs& args, int64_t row, AccumulatorRow* acc, Lookahead& ahead) const {
    // Load the accumulators.
    AccumulatorRow* below = acc + kAmxTileM;
    amx.Load<0>(*acc, sizeof(AccumulatorRow));
    amx.Load<1>(*acc + kLanes, sizeof(AccumulatorRow));
    if (kHasTwoTiles) {
      amx.Load<2>(*below, sizeof(AccumulatorRow));
      amx.Load<3>(*below + kLanes, sizeof(AccumulatorRow));
    }

    // Mainloop: take 32 of K in each step, which is one half of both sides.
    const int64_t stride = args.x_stride;
    const Bf16Tile* x = args.X<Bf16Tile>(first_k_tile, row);
    for (int64_t i = 0; i < k_tiles; ++i, x += stride) {
      for (int half = 0; half < 2; ++half) {
        const int k = half * kSideK / 4;
        amx.Stream<4>(x->values[k], sizeof *x);
        amx.Load<6>(weights[i][half][0], kBytes);
        amx.MultiplyAdd<0, 4, 6>();
        amx.Load<7>(weights[i][half][1], kBytes);
        amx.MultiplyAdd<1, 4, 7>();
        if (kHasTwoTiles) {
          amx.Stream<5>(x[kAmxTileM].values[k], sizeof *x);
          amx.MultiplyAdd<2, 5, 6>();
          amx.MultiplyAdd<3, 5, 7>();
        }
        ahead.Step();
      }
    }

    // Store the accumulators.
    amx.Store<0>(*acc, sizeof(AccumulatorRow));
    amx.Store<1>(*acc + kLanes, sizeof(AccumulatorRow));
    if (kHasTwoTiles) {
      amx.Store<2>(*below, sizeof(AccumulatorRow));
      amx.Store<3>(*below + kLanes, sizeof(AccumulatorRow));
    }
  }
};

// Multiplies the block a panel at a time. The last AMX tile may have rows past M: packing.cc leaves room to read them,
// and their results are dropped.
void GemmAmx(const MicrokernelArgs& args) {
  constexpr int kPassM = 2 * kAmxTileM, kPanelN = AmxPanel::kPanelN;
  static_assert(kLanes == 16 && kMaxBlockM % kPassM == 0);
  const int passes = (args.m + kPassM - 1) / kPassM;
  AmxUnit amx;
  AmxPanel panel;
  alignas(64) AmxPanel::AccumulatorRow acc[kTileN / kPanelN][kMaxBlockM];
  for (auto& each : acc) std::memset(each, 0, passes * kPassM * sizeof *each);

  // Decode each panel, and pass every row of x over it.
  for (panel.first_k_tile = args.first_k_tile; panel.first_k_tile < args.end_k_tile;
       panel.first_k_tile += panel.kMaxKTiles) {
    panel.k_tiles = std::min<int64_t>(panel.kMaxKTiles, args.end_k_tile - panel.first_k_tile);
    const int64_t steps = panel.k_tiles * std::size(acc) * (4 + 2 * passes);
    Lookahead ahead(args.Tile(panel.first_k_tile + panel.k_tiles), panel.k_tiles * args.tile_bytes, steps);
    for (panel.first_column = 0; panel.first_column < args.n; panel.first_column += kPanelN) {
      WithDecoder(args.format, [&](auto decoder) { panel.Decode(args, decoder, ahead); });
      for (int64_t row = 0; row < args.m; row += kPassM) {
        AmxPanel::AccumulatorRow* to = acc[panel.first_column / kPanelN] + row;
        row + kAmxTileM < args.m ? panel.Multiply<true>(amx, args, row, to, ahead)
                                 : panel.Multiply<false>(amx, args, row, to, ahead);
      }
    }
  }

  // Add the results to the caller's accumulators, in each column's first lane.
  for (int64_t row = 0; row < args.m; ++row) {
    for (int column = 0; column < kTileN; column += kLanes / 2) {
      float* to = args.accumulators[row] + 2 * column;
      Store(to, LoadFloats(to) + LoadToFirstSide(acc[column / kPanelN][row] + column % kPanelN));
    }
  }
}
