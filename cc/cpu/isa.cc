#include "cc/cpu/isa.h"

#include <atomic>

#include "cc/cpu/amx.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace jbs::cpu {
namespace {

std::vector<const Level*> Detect() {
  std::vector<const Level*> levels{&kPortable};
  // Each needs those before it.
  const auto add = [&](const Level& level, bool is_present) { return is_present && (levels.push_back(&level), true); };
#if defined(__x86_64__)
#define JBS_HAS __builtin_cpu_supports
  add(kAvx2, JBS_HAS("avx2") && JBS_HAS("fma") && JBS_HAS("bmi2")) &&
      add(kAvx512, JBS_HAS("avx512f") && JBS_HAS("avx512bw") && JBS_HAS("avx512dq") && JBS_HAS("avx512vl")) &&
      add(kAvx512Vnni, JBS_HAS("avx512vnni")) && add(kAvx512Bf16, JBS_HAS("avx512bf16"));
#ifdef JBS_HAS_AMX
  add(kAmx, levels.back() == &kAvx512Bf16 && MatrixUnit::Request());
#endif
#elif defined(__aarch64__) && defined(__linux__)
  add(kNeon, true) && add(kNeonDot, getauxval(AT_HWCAP) & HWCAP_ASIMDDP);
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
  add(kNeon, true) && add(kNeonDot, true);
#elif defined(__aarch64__)
  add(kNeon, true);
#endif
  return levels;
}

const Level* Best() {
  const Level* last = SupportedLevels().back();
#ifdef __x86_64__
  // Intel's bfloat16 instruction is slower than the two multiplications that it stands for.
  if (last == &kAvx512Bf16 && __builtin_cpu_is("intel")) return &kAvx512Vnni;
#endif
  return last;
}

std::atomic<const Level*>& Active() {
  static std::atomic<const Level*> level = Best();
  return level;
}

}  // namespace

const std::vector<const Level*>& SupportedLevels() {
  static const std::vector<const Level*> levels = Detect();
  return levels;
}

const Level& ActiveLevel() { return *Active(); }

bool SetLevel(std::string_view name) {
  for (const Level* level : SupportedLevels()) {
    if (name == level->name) return Active() = level, true;
  }
  return false;
}

}  // namespace jbs::cpu
