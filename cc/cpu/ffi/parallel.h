// This header runs a handler's tasks on XLA's thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>

#include "xla/ffi/api/ffi.h"

namespace jbs::cpu {

// Runs `task(0)` to `task(count - 1)` on this thread and XLA's pool, starting them in that order. It never waits for
// the other threads, because this thread may itself belong to the pool. So `task` must own whatever it refers to.
template <class Task>
xla::ffi::Future ParallelFor(xla::ffi::ThreadPool& pool, int64_t count, int64_t max_threads, Task task) {
  const int64_t threads = std::max<int64_t>(1, std::min({count, max_threads, pool.num_threads()}));
  xla::ffi::CountDownPromise done(threads);
  xla::ffi::Future future(done);
  auto worker = [=, next = std::make_shared<std::atomic<int64_t>>(0)]() mutable {
    for (int64_t index; (index = next->fetch_add(1, std::memory_order_relaxed)) < count;) task(index);
    done.CountDown();
  };
  for (int64_t i = 1; i < threads; ++i) pool.Schedule(decltype(worker)(worker));
  worker();
  return future;
}

}  // namespace jbs::cpu
