// This file runs a workgroup on the CPU, with a fiber for each lane. A lane runs until it reaches an instruction that
// involves its wave, and waits there until the scheduler executes that instruction for all lanes that have reached it.
//
// The simulator takes the liberties that expose a missing wait or barrier:
// - LDS starts out as NaN.
// - A wave runs all the way to its next barrier before another moves. The waves' order is reversed at each barrier.
// - A copy to LDS spoils its destination at once, and lands only when s_waitcnt demands it.
#undef _FORTIFY_SOURCE  // it would forbid a jump to another stack
#include <fenv.h>
#include <setjmp.h>
#include <ucontext.h>

#include <cstdint>
#include <cstring>
#include <deque>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

#include "units.h"

namespace simulator {

Index thread_index, block_index;

namespace {

constexpr int kMaxThreads = 1024, kStackBytes = 256 << 10, kLdsBytes = 160 << 10;

// An `At` is the instruction at which a lane has stopped. A lane at `kNothing` is free to run.
enum class At { kNothing, kMfma, kPermute, kCopy, kWait, kReconverge, kBarrier, kEnd };

struct Permute {
  unsigned address, data, result;
};

struct Copy {
  const char* global;
  char* lds;
  int bytes;
};

struct Lane {
  std::unique_ptr<char[]> stack;
  jmp_buf place;
  At at;
  void* operands;
};

struct Wave {
  struct InFlight {
    char* lds;
    std::vector<char> data;
  };

  Lane* lanes;
  std::deque<InFlight> copies;
  bool has_waited_for_lds = false;
};

Lane all_lanes[kMaxThreads];
jmp_buf scheduler;
const Kernel* running;
void** running_parameters;

void require(bool condition, const char* rule) {
  if (!condition) throw std::runtime_error(rule);
}

// Suspends this lane at an instruction. It uses _setjmp, because swapcontext would make a system call each time.
void stop_at(At at, void* operands = nullptr) {
  Lane& lane = all_lanes[thread_index.x];
  lane.at = at;
  lane.operands = operands;
  if (_setjmp(lane.place) == 0) _longjmp(scheduler, 1);
}

// Runs a lane until it stops again. A lane's fiber is made on first use, and then serves one workgroup after another.
void resume(Lane& lane) {
  thread_index.x = &lane - all_lanes;
  if (_setjmp(scheduler) != 0) return;
  if (lane.stack) _longjmp(lane.place, 1);
  lane.stack.reset(new char[kStackBytes]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = lane.stack.get();
  context.uc_stack.ss_size = kStackBytes;
  const auto serve = [] {
    for (;; stop_at(At::kEnd)) running->run(running_parameters);
  };
  makecontext(&context, serve, 0);
  setcontext(&context);
}

template <class Operands>
Operands& operands_of(const Wave& wave, int lane) {
  return *static_cast<Operands*>(wave.lanes[lane].operands);
}

void start_copy(Wave& wave) {
  const Copy& first = operands_of<Copy>(wave, 0);
  require(first.bytes == 4 || first.bytes == 16, "the simulator copies 4 or 16 bytes for each lane");
  Wave::InFlight copy{first.lds, std::vector<char>(kWave * first.bytes)};
  require(running->lds <= copy.lds && copy.lds + copy.data.size() <= running->lds_end, "a copy must stay within LDS");
  for (int lane = 0; lane < kWave; ++lane) {
    const Copy& own = operands_of<Copy>(wave, lane);
    require(own.lds == first.lds, "M0 holds one LDS address for the whole wave");
    require((uintptr_t(own.global) | uintptr_t(own.lds)) % own.bytes == 0, "a copy must be aligned");
    std::memcpy(&copy.data[lane * own.bytes], own.global, own.bytes);
  }
  std::memset(copy.lds, 0xff, copy.data.size());
  wave.copies.push_back(std::move(copy));
}

// Executes s_waitcnt: lands the oldest copies until at most vmcnt are left, and notes whether lgkmcnt is zero.
void wait(Wave& wave, int immediate) {
  const size_t vmcnt = (immediate & 15) | (immediate >> 14 & 3) << 4;
  for (; wave.copies.size() > vmcnt; wave.copies.pop_front()) {
    std::memcpy(wave.copies.front().lds, wave.copies.front().data.data(), wave.copies.front().data.size());
  }
  wave.has_waited_for_lds = (immediate >> 8 & 15) == 0;
}

// Executes an instruction for the lanes in the mask `active`, and frees them to run on.
void execute(Wave& wave, At instruction, uint64_t active) {
  require(instruction == At::kPermute || instruction == At::kReconverge || active == ~0ull,
          "the whole wave must reach an MFMA, a copy or a wait");
  const auto is_active = [&](int lane) { return active >> lane & 1; };
  if (instruction == At::kMfma) {
    const Mfma* lanes[kWave];
    for (int lane = 0; lane < kWave; ++lane) lanes[lane] = &operands_of<const Mfma>(wave, lane);
    multiply(lanes);
  }
  if (instruction == At::kCopy) start_copy(wave);
  if (instruction == At::kWait) wait(wave, operands_of<int>(wave, 0));
  for (int lane = 0; lane < kWave; ++lane) {
    if (!is_active(lane)) continue;
    wave.lanes[lane].at = At::kNothing;
    if (instruction != At::kPermute) continue;
    Permute& own = operands_of<Permute>(wave, lane);
    const int other = own.address / 4 % kWave;
    own.result = is_active(other) ? operands_of<Permute>(wave, other).data : 0;
  }
}

// Returns the instruction to execute next. A wait comes last, since lanes that reach it early have only skipped a
// branch that the others are still in.
At next_instruction(const Wave& wave) {
  At next = At::kEnd;
  for (int lane = 0; lane < kWave; ++lane) {
    const At at = wave.lanes[lane].at;
    if (at != At::kEnd && (next == At::kEnd || next == At::kWait)) next = at;
  }
  return next;
}

// Runs a wave to its next barrier or to its end, and returns whether it stopped at a barrier.
bool advance(Wave& wave) {
  for (;;) {
    for (int lane = 0; lane < kWave; ++lane) {
      if (wave.lanes[lane].at == At::kNothing) resume(wave.lanes[lane]);
    }
    const At instruction = next_instruction(wave);
    if (instruction == At::kEnd) return false;
    uint64_t active = 0;
    for (int lane = 0; lane < kWave; ++lane) active |= uint64_t(wave.lanes[lane].at == instruction) << lane;
    execute(wave, instruction, active);
    if (instruction != At::kBarrier) continue;
    require(std::exchange(wave.has_waited_for_lds, false), "s_barrier does not itself wait for accesses to LDS");
    return true;
  }
}

void run_block(unsigned threads) {
  if (running->lds) std::memset(running->lds, 0xff, running->lds_end - running->lds);
  std::vector<Wave> waves(threads / kWave);
  for (unsigned i = 0; i < threads; ++i) {
    all_lanes[i].at = At::kNothing;
    waves[i / kWave].lanes = &all_lanes[i - i % kWave];
  }
  for (unsigned iteration = block_index.x, waiting = 1; waiting > 0; ++iteration) {
    waiting = 0;
    for (size_t i = 0; i < waves.size(); ++i) waiting += advance(waves[iteration % 2 ? waves.size() - 1 - i : i]);
    require(waiting == 0 || waiting == waves.size(), "every wave must reach each barrier");
  }
  for (const Wave& wave : waves) require(wave.copies.empty(), "a wave must not end with a copy in flight");
}

}  // namespace

void mfma(const Mfma& instruction) { stop_at(At::kMfma, const_cast<Mfma*>(&instruction)); }

unsigned ds_bpermute(unsigned address, unsigned data) {
  Permute permute{address, data};
  stop_at(At::kPermute, &permute);
  return permute.result;
}

void global_load_lds(const void* global, void* lds, int bytes) {
  Copy copy{static_cast<const char*>(global), static_cast<char*>(lds), bytes};
  stop_at(At::kCopy, &copy);
}

void s_waitcnt(int immediate) { stop_at(At::kWait, &immediate); }
void s_barrier() { stop_at(At::kBarrier); }
void reconverge() { stop_at(At::kReconverge); }

void run_grid(const Kernel& kernel, unsigned blocks, unsigned threads, void** parameters) {
  require(threads % kWave == 0 && int(threads) <= std::min(kernel.max_threads, kMaxThreads), "a block is whole waves");
  require(kernel.lds_end - kernel.lds <= kLdsBytes, "a block has 160 KiB of LDS");
  running = &kernel;
  running_parameters = parameters;

  // XLA's threads flush subnormals, and the card does not.
  struct KeepingSubnormals {
    fenv_t callers;
    KeepingSubnormals() {
      fegetenv(&callers);
      fesetenv(FE_DFL_ENV);
    }
    ~KeepingSubnormals() { fesetenv(&callers); }
  } scope;
  try {
    for (block_index.x = 0; block_index.x < blocks; ++block_index.x) run_block(threads);
  } catch (const std::runtime_error&) {
    for (Lane& lane : all_lanes) lane.stack.reset();
    throw;
  }
}

}  // namespace simulator
