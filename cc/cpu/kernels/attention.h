// This header is flash attention on the CPU. A task walks over the keys a tile at a time, with an online softmax.
//
// Each SIMD lane holds one query row, which is one head of one query, so the softmax never reduces across a vector.

constexpr int kTileKeys = 128;  // must equal TILE_KEYS in jax_blockscale/reference/attention/fp8.py
constexpr float kMasked = -std::numeric_limits<float>::infinity(), kLowest = std::numeric_limits<float>::lowest();
constexpr float kLog2E = 1.44269504f;

JBS_INLINE Floats Larger(Floats a, Floats b) { return a > b ? a : b; }

// Returns exp(x) for x <= 0. A NaN stays NaN.
JBS_INLINE Floats Exp(Floats x) {
  const Floats power = x * kLog2E, rounded = power + 1.5f * kRounder,
               rest = (power - (rounded - 1.5f * kRounder)) / kLog2E;
  Floats series = {};
  for (const float term : {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1.f, 1.f}) series = series * rest + term;
  return power < -125 ? 0 : series * Floats(((Ints(rounded) & 0x1ff) + 127) << 23 & 0x7f800000);
}

// Returns exp(x) on the grid of E4M3, as jax_blockscale/reference/attention/fp8.py defines it. x is a logit minus its
// tile's maximum.
JBS_INLINE Floats Fp8Exp(Floats x) {
  const Floats steps = x * (8 * kLog2E), near = steps > -120 ? steps : -120;
  const Ints whole = __builtin_convertvector(near, Ints);
  const Ints codes = 120 + whole + (__builtin_convertvector(whole, Floats) > near);
  const Floats values = codes < 8 ? __builtin_convertvector(codes, Floats) * 0x1p-17f : Floats((codes + 896) << 20);
  return x == x ? values : x;
}

// Computes `out[i][lane] = sum over j of left[i * i_step + j * j_step] * right[j][lane]`, for `kVectors` vectors of
// lanes. It may round `is` up to a multiple of 8, so `left` and `out` must have room for that.
template <int kVectors>
void MultiplyLanes(const float* left, int64_t i_step, int64_t j_step, const float* right, float* out, int64_t is,
                   int64_t js) {
  constexpr int kRows = 8 / kVectors;
  for (int64_t i = 0; i < is; i += kRows) {
    Floats accumulators[kRows][kVectors] = {};
    for (int64_t j = 0; j < js; ++j) {
      JBS_UNROLL
      for (int n = 0; n < 8; ++n) {
        const int row = n / kVectors, vector = n % kVectors;
        accumulators[row][vector] +=
            left[(i + row) * i_step + j * j_step] * LoadFloats(right + j * kTaskLanes + vector * kLanes);
      }
    }
    JBS_UNROLL
    for (int n = 0; n < 8; ++n) {
      Store(out + (i + n / kVectors) * kTaskLanes + n % kVectors * kLanes, accumulators[n / kVectors][n % kVectors]);
    }
  }
}

// A `Task` computes the output of up to `kTaskLanes` query rows that share a KV head.
class Task {
 public:
  Task(const Attention& a, int64_t task)
      : a_(a),
        gqa_group_(a.heads / a.kv_heads),
        batch_(task / a.lane_blocks() / a.kv_heads),
        kv_head_(task / a.lane_blocks() % a.kv_heads),
        first_lane_(task % a.lane_blocks() * kTaskLanes),
        lanes_(std::min<int64_t>(kTaskLanes, a.queries * gqa_group_ - first_lane_)),
        stride_(round_up(std::max(a.key_dim, a.value_dim), kSubblock)),
        queries_(a.key_dim * kTaskLanes),
        decoded_(kTileKeys * stride_ + kSubblock),
        logits_(kTileKeys * kTaskLanes),
        tile_out_(stride_ * kTaskLanes),
        out_(stride_ * kTaskLanes),
        codes_(stride_) {}

  void Run() {
    // Prologue: transpose the queries into lanes, and find the range of keys that any of them sees.
    int64_t start = a_.keys, end = 0;
    for (int lane = 0; lane < lanes_; ++lane) {
      for (int64_t i = 0; i < a_.key_dim; ++i) queries_[i * kTaskLanes + lane] = a_.query[Row(lane) * a_.key_dim + i];
      if (Start(lane) < End(lane)) {
        start = std::min(start, Start(lane));
        end = std::max(end, End(lane));
      }
    }
    std::fill_n(row_max_, kTaskLanes, kLowest);

    // Mainloop: take one aligned tile of keys at a time.
    for (int64_t first = start, last; first < end; first = last) {
      last = std::min(first / kTileKeys * kTileKeys + kTileKeys, end);

      // Compute the logits, Q K^T.
      DecodeTile(a_.key, a_.key_dim, first, last, a_.shared_dim());
      Multiply(stride_, 1, queries_, logits_, last - first, a_.key_dim);
      for (int lane = 0; lane < lanes_; ++lane) TransformAndMask(lane, first, last);

      // Turn the logits into probabilities, in place.
      for (int lane = 0; lane < lanes_; lane += kLanes) Exponentiate(lane, last - first);

      // Compute P V, and merge it into the running output.
      if (!a_.is_latent) DecodeTile(a_.value, a_.value_dim, first, last, 0);
      Multiply(1, stride_, logits_, tile_out_, a_.value_dim, last - first);
      for (int lane = 0; lane < lanes_; lane += kLanes) Accumulate(lane);
    }

    // Epilogue: normalise, and write the results.
    for (int lane = 0; lane < lanes_; ++lane) Finish(lane);
  }

 private:
  int64_t Query(int lane) const { return (first_lane_ + lane) / gqa_group_; }
  int64_t Head(int lane) const { return kv_head_ * gqa_group_ + (first_lane_ + lane) % gqa_group_; }
  int64_t Token(int lane) const { return batch_ * a_.queries + Query(lane); }
  int64_t Row(int lane) const { return Token(lane) * a_.heads + Head(lane); }
  int64_t Start(int lane) const { return std::max(a_.starts[Token(lane)], 0); }
  int64_t End(int lane) const { return std::min<int64_t>(a_.ends[Token(lane)], a_.keys); }

  // Decodes the keys or the values from `first` up to `last` into `decoded_`. Their first `shared` channels come from
  // the values. A row's last vector may overrun, so the parts are decoded in the order of their addresses.
  void DecodeTile(const Rows& rows, int64_t length, int64_t first, int64_t last, int64_t shared) {
    for (int64_t key = first; key < last; ++key) {
      const int64_t page = a_.pages[batch_ * a_.keys + key], slot = a_.slots[batch_ * a_.keys + key];
      const int64_t row = a_.is_head_major ? (page * a_.kv_heads + kv_head_) * a_.page_size + slot
                                           : (page * a_.page_size + slot) * a_.kv_heads + kv_head_;
      float* to = &decoded_[(key - first) * stride_];
      if (shared > 0) DecodeRow(a_.value, {row, row, 0, shared}, to, codes_.data());
      DecodeRow(rows, {row, row, 0, length - shared}, to + shared, codes_.data());
    }
  }

  void Multiply(int64_t i_step, int64_t j_step, const std::vector<float>& right, std::vector<float>& out, int64_t is,
                int64_t js) const {
    int lane = 0;
    for (; lane + kLanes < lanes_; lane += 2 * kLanes) {
      MultiplyLanes<2>(decoded_.data(), i_step, j_step, &right[lane], &out[lane], is, js);
    }
    if (lane < lanes_) MultiplyLanes<1>(decoded_.data(), i_step, j_step, &right[lane], &out[lane], is, js);
  }

  // Applies the scale, the soft cap, the bias and every mask to one query row's logits.
  void TransformAndMask(int lane, int64_t first, int64_t last) {
    const int64_t start = Start(lane), end = End(lane);
    const auto each = [&](auto change) {
      for (int64_t key = first; key < last; ++key) {
        float& logit = logits_[(key - first) * kTaskLanes + lane];
        logit = change(logit, key);
      }
    };
    each([&](float logit, int64_t) { return logit * a_.scale; });
    if (a_.soft_cap > 0) each([&](float logit, int64_t) { return a_.soft_cap * tanhf(logit / a_.soft_cap); });
    if (a_.bias.data != nullptr) {
      const float* row = a_.bias.Row(batch_, Head(lane), Query(lane));
      each([&](float logit, int64_t key) { return logit + row[key * a_.bias.step()]; });
    }
    if (a_.mask.data != nullptr) {
      const bool* row = a_.mask.Row(batch_, Head(lane), Query(lane));
      each([&](float logit, int64_t key) { return row[key * a_.mask.step()] ? logit : kMasked; });
    }
    if (a_.key_segments != nullptr) {
      const int32_t own = a_.query_segments[Token(lane)], *row = a_.key_segments + batch_ * a_.keys;
      each([&](float logit, int64_t key) { return row[key] == own ? logit : kMasked; });
    }
    if (first < start || end < last) {
      each([&](float x, int64_t key) { return start <= key && key < end ? x : kMasked; });
    }
  }

  // Exponentiates a vector of query rows' logits, relative to the tile's own maximum, and records that maximum and the
  // sum.
  void Exponentiate(int lane, int64_t keys) {
    float* logits = &logits_[lane];
    Floats tile_max = Floats{} + kLowest, tile_sum = {};
    for (int64_t key = 0; key < keys; ++key) tile_max = Larger(LoadFloats(logits + key * kTaskLanes), tile_max);
    for (int64_t key = 0; key < keys; ++key, logits += kTaskLanes) {
      const Floats below = LoadFloats(logits) - tile_max, power = a_.rounds_probabilities ? Fp8Exp(below) : Exp(below);
      Store(logits, power);
      tile_sum += power;
    }
    Store(tile_max_ + lane, tile_max);
    Store(tile_sum_ + lane, tile_sum);
  }

  // Merges the tile's sum and output into the running ones, rescaling both to the new maximum.
  void Accumulate(int lane) {
    const Floats earlier = LoadFloats(row_max_ + lane), own = LoadFloats(tile_max_ + lane),
                 row_max = Larger(own, earlier);
    const Floats rescale = Exp(earlier - row_max), added = Exp(own - row_max);
    Store(row_max_ + lane, row_max);
    Store(row_sum_ + lane, LoadFloats(row_sum_ + lane) * rescale + LoadFloats(tile_sum_ + lane) * added);
    for (int64_t i = lane; i < a_.value_dim * kTaskLanes; i += kTaskLanes) {
      Store(&out_[i], LoadFloats(&out_[i]) * rescale + LoadFloats(&tile_out_[i]) * added);
    }
  }

  // Writes one query row's output and log-sum-exp. The sink joins the denominator, and a row that saw no key gives
  // zeros.
  void Finish(int lane) const {
    const float sink = a_.sinks.data == nullptr ? kMasked : *a_.sinks.Row(batch_, Head(lane), 0);
    const float row_max = std::max(row_max_[lane], sink), rescale = expf(row_max_[lane] - row_max);
    const float total = row_sum_[lane] * rescale + expf(sink - row_max), factor = rescale / total;
    for (int64_t i = 0; i < a_.value_dim; ++i) {
      a_.out[Row(lane) * a_.value_dim + i] = row_sum_[lane] == 0 ? 0 : out_[i * kTaskLanes + lane] * factor;
    }
    a_.log_sum_exp[Row(lane)] = row_max + logf(total);
  }

  const Attention& a_;
  const int64_t gqa_group_, batch_, kv_head_, first_lane_, lanes_, stride_;
  // Each of these buffers but `decoded_` has the lane as its last axis.
  std::vector<float> queries_, decoded_, logits_, tile_out_, out_;
  std::vector<uint8_t> codes_;
  float row_max_[kTaskLanes], row_sum_[kTaskLanes] = {}, tile_max_[kTaskLanes], tile_sum_[kTaskLanes];
};

void Attend(const Attention& attention, int64_t task) { Task(attention, task).Run(); }
