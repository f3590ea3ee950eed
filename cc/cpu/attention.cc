#include "cc/cpu/attention.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "cc/cpu/clones.h"
#include "common/codes.cuh"

namespace jbs::cpu {
namespace {

// A query's head is a lane, so the softmax never works across a vector.
constexpr int kLanes = 8, kTaskLanes = 64;
using Floats = float __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
using Ints = int32_t __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

constexpr int kTileKeys = 128;  // as TILE_KEYS in jax_blockscale/reference/attention/eight_bit.py
constexpr float kHidden = -std::numeric_limits<float>::infinity(), kLowest = std::numeric_limits<float>::lowest();
constexpr float kLog2E = 1.44269504f;

int64_t LaneBlocks(const Attention& a) { return (a.queries * (a.heads / a.kv_heads) + kTaskLanes - 1) / kTaskLanes; }
Floats& At(float* values) { return *reinterpret_cast<Floats*>(values); }

// For x up to zero. It keeps a NaN.
Floats Exp(const Floats& x) {
  const Floats power = x * kLog2E, rounded = power + 1.5f * kRounder,
               rest = (power - (rounded - 1.5f * kRounder)) / kLog2E;
  Floats series = {};
  for (const float term : {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1.f, 1.f}) series = series * rest + term;
  return power < -125 ? 0 : series * Floats(((Ints(rounded) & 0x1ff) + 127) << 23 & 0x7f800000);
}

// As `exp` in eight_bit.py, for x relative to its tile's largest.
Floats RoundedExp(const Floats& x) {
  const Floats steps = x * (8 * kLog2E), near = steps > -120 ? steps : -120;
  const Ints whole = __builtin_convertvector(near, Ints);
  const Ints codes = 120 + whole + (__builtin_convertvector(whole, Floats) > near);
  const Floats values = codes < 8 ? __builtin_convertvector(codes, Floats) * 0x1p-17f : Floats((codes + 896) << 20);
  return x == x ? values : x;
}

// `out[i][lane] = sum over j of left[i * i_step + j * j_step] * right[j][lane]`, for whole eights of i.
template <int kVectors>
void MultiplyLanes(const float* left, int64_t i_step, int64_t j_step, float* right, float* out, int64_t is,
                   int64_t js) {
  constexpr int kRows = 8 / kVectors;
  for (int64_t i = 0; i < is; i += kRows) {
    Floats sums[kRows][kVectors] = {};
    for (int64_t j = 0; j < js; ++j) {
      static_for<8>([&](int n) {
        const int row = n / kVectors, vector = n % kVectors;
        sums[row][vector] += left[(i + row) * i_step + j * j_step] * At(right + j * kTaskLanes + vector * kLanes);
      });
    }
    static_for<8>([&](int n) {
      At(out + (i + n / kVectors) * kTaskLanes + n % kVectors * kLanes) = sums[n / kVectors][n % kVectors];
    });
  }
}

template <int kBits>
void DecodeCodes(const Rows& rows, int64_t row, int64_t length, float* to) {
  const u8* codes = rows.data + row * rows.row_bytes;
  const float tensor_scale = rows.tensor_scales == nullptr ? 1 : rows.tensor_scales[row];
  for (int64_t i = 0, block = row * rows.blocks; i < length; ++block) {
    const float scale = rows.scale_values == nullptr ? static_cast<const float*>(rows.scales)[block]
                                                     : rows.scale_values[static_cast<const u8*>(rows.scales)[block]];
    for (const int64_t end = std::min(i + rows.block, length); i < end; ++i) {
      to[i] = rows.code_values[code_at(codes, i, kBits) % (1 << kBits)] * scale * tensor_scale;
    }
  }
}

void Decode(const Rows& rows, int64_t row, int64_t length, float* to) {
  const auto widen_all = [&]<class T>(T) {
    const T* from = reinterpret_cast<const T*>(rows.data + row * rows.row_bytes);
    std::transform(from, from + length, to, [](T value) { return widen(value); });
  };
  if (rows.code_values != nullptr) {
    if (rows.code_bits == 4) DecodeCodes<4>(rows, row, length, to);
    if (rows.code_bits == 6) DecodeCodes<6>(rows, row, length, to);
    if (rows.code_bits == 8) DecodeCodes<8>(rows, row, length, to);
  } else {
    if (rows.dtype == Dtype::kBfloat16) widen_all(bfloat16{});
    if (rows.dtype == Dtype::kFloat16) widen_all(float16{});
    if (rows.dtype == Dtype::kFloat32) widen_all(float32{});
  }
}

class Task {
 public:
  Task(const Attention& a, int64_t task)
      : a_(a),
        group_(a.heads / a.kv_heads),
        batch_(task / LaneBlocks(a) / a.kv_heads),
        kv_head_(task / LaneBlocks(a) % a.kv_heads),
        first_lane_(task % LaneBlocks(a) * kTaskLanes),
        lanes_(std::min<int64_t>(kTaskLanes, a.queries * group_ - first_lane_)),
        stride_(round_up(std::max(a.depth, a.width), 8)),
        queries_(a.depth * kTaskLanes),
        decoded_(kTileKeys * stride_),
        logits_(kTileKeys * kTaskLanes),
        product_(stride_ * kTaskLanes),
        out_(stride_ * kTaskLanes) {}

  void Run() {
    int64_t start = a_.keys, end = 0;
    for (int lane = 0; lane < lanes_; ++lane) {
      for (int64_t i = 0; i < a_.depth; ++i) queries_[i * kTaskLanes + lane] = a_.query[Row(lane) * a_.depth + i];
      if (Start(lane) < End(lane)) start = std::min(start, Start(lane)), end = std::max(end, End(lane));
    }
    std::fill_n(tops_, kTaskLanes, kLowest);
    for (int64_t first = start, last; first < end; first = last) {
      last = std::min(first / kTileKeys * kTileKeys + kTileKeys, end);
      DecodeTile(a_.key, a_.depth, first, last);
      Multiply(stride_, 1, queries_, logits_, last - first, a_.depth);
      for (int lane = 0; lane < lanes_; ++lane) Adjust(lane, first, last);
      for (int lane = 0; lane < lanes_; lane += kLanes) Exponentiate(lane, last - first);
      DecodeTile(a_.value, a_.width, first, last);
      Multiply(1, stride_, logits_, product_, a_.width, last - first);
      for (int lane = 0; lane < lanes_; lane += kLanes) Accumulate(lane);
    }
    for (int lane = 0; lane < lanes_; ++lane) Finish(lane);
  }

 private:
  int64_t Query(int lane) const { return (first_lane_ + lane) / group_; }
  int64_t Head(int lane) const { return kv_head_ * group_ + (first_lane_ + lane) % group_; }
  int64_t Token(int lane) const { return batch_ * a_.queries + Query(lane); }
  int64_t Row(int lane) const { return Token(lane) * a_.heads + Head(lane); }
  int64_t Start(int lane) const { return std::max(a_.starts[Token(lane)], 0); }
  int64_t End(int lane) const { return std::min<int64_t>(a_.ends[Token(lane)], a_.keys); }

  void DecodeTile(const Rows& rows, int64_t length, int64_t first, int64_t last) {
    for (int64_t key = first; key < last; ++key) {
      const int64_t page = a_.pages[batch_ * a_.keys + key], slot = a_.slots[batch_ * a_.keys + key];
      const int64_t row = a_.is_head_major ? (page * a_.kv_heads + kv_head_) * a_.page_size + slot
                                           : (page * a_.page_size + slot) * a_.kv_heads + kv_head_;
      Decode(rows, row, length, &decoded_[(key - first) * stride_]);
    }
  }

  void Multiply(int64_t i_step, int64_t j_step, std::vector<float>& right, std::vector<float>& out, int64_t is,
                int64_t js) const {
    int lane = 0;
    for (; lane + kLanes < lanes_; lane += 2 * kLanes) {
      MultiplyLanes<2>(decoded_.data(), i_step, j_step, &right[lane], &out[lane], is, js);
    }
    if (lane < lanes_) MultiplyLanes<1>(decoded_.data(), i_step, j_step, &right[lane], &out[lane], is, js);
  }

  void Adjust(int lane, int64_t first, int64_t last) {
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
      const float* line = a_.bias.Line(batch_, Head(lane), Query(lane));
      each([&](float logit, int64_t key) { return logit + line[key * a_.bias.step()]; });
    }
    if (a_.mask.data != nullptr) {
      const bool* line = a_.mask.Line(batch_, Head(lane), Query(lane));
      each([&](float logit, int64_t key) { return line[key * a_.mask.step()] ? logit : kHidden; });
    }
    if (a_.key_segments != nullptr) {
      const int32_t own = a_.query_segments[Token(lane)], *line = a_.key_segments + batch_ * a_.keys;
      each([&](float logit, int64_t key) { return line[key] == own ? logit : kHidden; });
    }
    if (first < start || end < last)
      each([&](float x, int64_t key) { return start <= key && key < end ? x : kHidden; });
  }

  // Relative to the tile's own largest logit.
  void Exponentiate(int lane, int64_t keys) {
    const auto logits = [&](int64_t key) -> Floats& { return At(&logits_[key * kTaskLanes + lane]); };
    Floats top = Floats{} + kLowest, sum = {};
    for (int64_t key = 0; key < keys; ++key) top = logits(key) > top ? logits(key) : top;
    for (int64_t key = 0; key < keys; ++key) {
      sum += logits(key) = a_.rounds_probabilities ? RoundedExp(logits(key) - top) : Exp(logits(key) - top);
    }
    At(tile_tops_ + lane) = top, At(tile_sums_ + lane) = sum;
  }

  void Accumulate(int lane) {
    const Floats earlier = At(tops_ + lane), own = At(tile_tops_ + lane), top = own > earlier ? own : earlier;
    const Floats kept = Exp(earlier - top), added = Exp(own - top);
    At(tops_ + lane) = top;
    At(sums_ + lane) = At(sums_ + lane) * kept + At(tile_sums_ + lane) * added;
    for (int64_t i = lane; i < a_.width * kTaskLanes; i += kTaskLanes) {
      At(&out_[i]) = At(&out_[i]) * kept + At(&product_[i]) * added;
    }
  }

  void Finish(int lane) const {
    const float sink = a_.sinks.data == nullptr ? kHidden : *a_.sinks.Line(batch_, Head(lane), 0);
    const float top = std::max(tops_[lane], sink), kept = expf(tops_[lane] - top);
    const float total = sums_[lane] * kept + expf(sink - top), factor = kept / total;
    for (int64_t i = 0; i < a_.width; ++i) {
      a_.out[Row(lane) * a_.width + i] = sums_[lane] == 0 ? 0 : out_[i * kTaskLanes + lane] * factor;
    }
    a_.log_sum_exp[Row(lane)] = top + logf(total);
  }

  const Attention& a_;
  const int64_t group_, batch_, kv_head_, first_lane_, lanes_, stride_;
  std::vector<float> queries_, decoded_, logits_, product_, out_;  // all but `decoded_` have lanes innermost
  float tops_[kTaskLanes], sums_[kTaskLanes] = {}, tile_tops_[kTaskLanes], tile_sums_[kTaskLanes];
};

JBS_CLONED_WHOLE void RunTask(const Attention& attention, int64_t task) { Task(attention, task).Run(); }

}  // namespace

int64_t Attention::tasks() const { return batch * kv_heads * LaneBlocks(*this); }

void Attention::Run(int64_t task) const { RunTask(*this, task); }

}  // namespace jbs::cpu
