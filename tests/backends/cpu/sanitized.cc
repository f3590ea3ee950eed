// The CPU's handlers, each run on copies of its buffers. XLA keeps many in one allocation, where AddressSanitizer could
// not tell an overrun from the next one's use. sanitized.py loads these.
#include <algorithm>
#include <deque>
#include <thread>
#include <vector>

#include "cc/cpu/ffi/handlers.h"
#include "cc/cpu/isa.h"

namespace {

class ExactBuffer {
 public:
  // A result starts as NaN, so that a part which is not written shows.
  ExactBuffer(void* original, bool is_result)
      : buffer_(*static_cast<XLA_FFI_Buffer*>(original)),
        original_(static_cast<uint8_t*>(buffer_.data)),
        bytes_(xla::ffi::AnyBuffer(&buffer_).size_bytes(), 0xff),
        is_result_(is_result) {
    if (!is_result) std::copy_n(original_, bytes_.size(), bytes_.data());
    buffer_.data = bytes_.data();
  }
  ~ExactBuffer() {
    if (is_result_) std::copy(bytes_.begin(), bytes_.end(), original_);
  }

  void* get() { return &buffer_; }

 private:
  XLA_FFI_Buffer buffer_;
  uint8_t* original_;
  std::vector<uint8_t> bytes_;
  bool is_result_;
};

// In place of XLA's pool, whose tasks cannot be waited for.
thread_local std::vector<std::thread> threads;

XLA_FFI_Error* Schedule(XLA_FFI_ThreadPool_Schedule_Args* args) {
  threads.emplace_back(args->task, args->data);
  return nullptr;
}

XLA_FFI_Error* OnExactBuffers(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* frame) {
  std::deque<ExactBuffer> buffers;
  std::vector<void*> args, rets;
  for (int64_t i = 0; i < frame->args.size; ++i) args.push_back(buffers.emplace_back(frame->args.args[i], false).get());
  for (int64_t i = 0; i < frame->rets.size; ++i) rets.push_back(buffers.emplace_back(frame->rets.rets[i], true).get());
  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_ThreadPool_Schedule = Schedule;

  XLA_FFI_CallFrame copy = *frame;
  copy.api = &api, copy.args.args = args.data(), copy.rets.rets = rets.data();
  XLA_FFI_Error* error = handler(&copy);
  for (; !threads.empty(); threads.pop_back()) threads.back().join();
  frame->future = copy.future;
  return error;
}

}  // namespace

extern "C" {

XLA_FFI_Error* cpu_matmul(XLA_FFI_CallFrame* frame) { return OnExactBuffers(JbsCpuMatmul, frame); }
XLA_FFI_Error* cpu_attention(XLA_FFI_CallFrame* frame) { return OnExactBuffers(JbsCpuAttention, frame); }
XLA_FFI_Error* cpu_write_tokens(XLA_FFI_CallFrame* frame) { return OnExactBuffers(JbsCpuWriteTokens, frame); }
XLA_FFI_Error* cpu_quantize(XLA_FFI_CallFrame* frame) { return OnExactBuffers(JbsCpuQuantize, frame); }
XLA_FFI_Error* cpu_dequantize(XLA_FFI_CallFrame* frame) { return OnExactBuffers(JbsCpuDequantize, frame); }
XLA_FFI_Error* cpu_to_tiles(XLA_FFI_CallFrame* frame) { return OnExactBuffers(JbsCpuRepackToPrepared, frame); }
XLA_FFI_Error* cpu_from_tiles(XLA_FFI_CallFrame* frame) { return OnExactBuffers(JbsCpuRepackToPacked, frame); }

bool set_cpu_level(const char* name) { return jbs::cpu::SetIsa(name); }
}
