// This file calls the package's ROCm handlers from JAX's CPU platform, as the ROCm platform would: with a stream, and
// first to initialize and then to execute. Each buffer is moved to memory of its own, where results start out as NaN
// and an overrun is noticed.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <vector>

#include "xla/ffi/api/c_api.h"

extern "C" {
XLA_FFI_Handler *initialize_handler, *execute_handler;
intptr_t stream_device = 1;
}

namespace {

size_t bytes_of(const XLA_FFI_Buffer& buffer) {
  size_t bytes = 1;
  switch (buffer.dtype) {
    case XLA_FFI_DataType_S16:
    case XLA_FFI_DataType_U16:
    case XLA_FFI_DataType_F16:
    case XLA_FFI_DataType_BF16:
      bytes = 2;
      break;
    case XLA_FFI_DataType_S32:
    case XLA_FFI_DataType_U32:
    case XLA_FFI_DataType_F32:
      bytes = 4;
      break;
    case XLA_FFI_DataType_S64:
    case XLA_FFI_DataType_U64:
      bytes = 8;
      break;
    default:
      break;
  }
  for (int64_t axis = 0; axis < buffer.rank; ++axis) bytes *= buffer.dims[axis];
  return bytes;
}

// A `Guarded` is a buffer between margins of NaN. It ends within 16 bytes of a page that cannot be read.
class Guarded {
 public:
  explicit Guarded(size_t bytes) : bytes_(bytes), room_((bytes / kPage + 2) * kPage) {
    start_ =
        static_cast<char*>(mmap(nullptr, room_ + kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(start_ + room_, kPage, PROT_NONE);
    std::memset(start_, kNan, room_);
  }
  Guarded(const Guarded&) = delete;
  ~Guarded() { munmap(start_, room_ + kPage); }

  char* data() const { return start_ + (room_ - bytes_) / 16 * 16; }

  bool has_clean_margins() const {
    const auto is_clean = [](char byte) { return byte == kNan; };
    return std::all_of(start_, data(), is_clean) && std::all_of(data() + bytes_, start_ + room_, is_clean);
  }

 private:
  static constexpr char kNan = char(0xff);
  static inline const size_t kPage = sysconf(_SC_PAGESIZE);

  size_t bytes_, room_;
  char* start_;
};

}  // namespace

extern "C" XLA_FFI_Error* call_as_rocm(XLA_FFI_CallFrame* original) {
  if (original->extension_start) return execute_handler(original);  // XLA only asks about the handler

  // Give the handlers a stream.
  XLA_FFI_Api api = *original->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = reinterpret_cast<void*>(stream_device);
    return nullptr;
  };
  XLA_FFI_CallFrame frame = *original;
  const int64_t operands = frame.args.size, count = operands + frame.rets.size;
  const auto given = [&](int64_t i) -> const XLA_FFI_Buffer& {
    return *static_cast<XLA_FFI_Buffer*>(i < operands ? original->args.args[i] : original->rets.rets[i - operands]);
  };

  // Move the buffers to guarded memory.
  std::map<std::pair<void*, size_t>, Guarded> memory;  // an operand and a result may be one buffer
  std::vector<XLA_FFI_Buffer> buffers(count);
  std::vector<void*> pointers(count);
  for (int64_t i = 0; i < count; ++i) {
    const size_t bytes = bytes_of(given(i));
    pointers[i] = &(buffers[i] = given(i));
    buffers[i].data = memory.try_emplace({given(i).data, bytes}, bytes).first->second.data();
    if (i < operands) std::memcpy(buffers[i].data, given(i).data, bytes);
  }
  frame.api = &api;
  frame.args.args = pointers.data();
  frame.rets.rets = pointers.data() + operands;

  // Run both stages.
  frame.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  if (XLA_FFI_Error* error = initialize_handler(&frame)) return error;
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  if (XLA_FFI_Error* error = execute_handler(&frame)) return error;

  // Copy the results back, and check the margins.
  for (int64_t i = operands; i < count; ++i) std::memcpy(given(i).data, buffers[i].data, bytes_of(given(i)));
  if (std::all_of(memory.begin(), memory.end(), [](const auto& each) { return each.second.has_clean_margins(); })) {
    return nullptr;
  }
  XLA_FFI_Error_Create_Args overrun{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr,
                                    "a kernel wrote outside its buffers", XLA_FFI_Error_Code_INTERNAL};
  return api.XLA_FFI_Error_Create(&overrun);
}
