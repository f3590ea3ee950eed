// This file detects which ISAs the CPU supports, and holds the active one.
#include "cc/cpu/isa.h"

#include <atomic>

#include "cc/cpu/amx.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace jbs::cpu {
namespace {

std::vector<const Isa*> Detect() {
  std::vector<const Isa*> isas{&kPortable};
  // Each ISA needs those before it, so the list stops at the first that is missing.
  const auto add = [&](const Isa& isa, bool is_present) {
    if (is_present) isas.push_back(&isa);
    return is_present;
  };
#if defined(__x86_64__)
#define JBS_HAS __builtin_cpu_supports
  unsigned a, b, features, d;
  const bool has_f16c = __get_cpuid(1, &a, &b, &features, &d) && features & bit_F16C;  // older Clangs cannot name it
  add(kAvx2, JBS_HAS("avx2") && JBS_HAS("fma") && JBS_HAS("bmi2") && has_f16c) &&
      add(kAvx512, JBS_HAS("avx512f") && JBS_HAS("avx512bw") && JBS_HAS("avx512dq") && JBS_HAS("avx512vl")) &&
      add(kAvx512Vnni, JBS_HAS("avx512vnni")) && add(kAvx512Bf16, JBS_HAS("avx512bf16"));
#ifdef JBS_HAS_AMX
  add(kAmx, isas.back() == &kAvx512Bf16 && AmxUnit::Request());
#endif
#elif defined(__aarch64__) && defined(__linux__)
  add(kNeon, true) && add(kNeonDot, getauxval(AT_HWCAP) & HWCAP_ASIMDDP);
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
  add(kNeon, true) && add(kNeonDot, true);
#elif defined(__aarch64__)
  add(kNeon, true);
#endif
  return isas;
}

// Returns the ISA that is active until `SetIsa` is called.
const Isa* Best() {
  const Isa* last = SupportedIsas().back();
#ifdef __x86_64__
  // On Intel CPUs, the bfloat16 dot product is slower than the two float32 FMAs that it replaces.
  if (last == &kAvx512Bf16 && __builtin_cpu_is("intel")) return &kAvx512Vnni;
#endif
  return last;
}

std::atomic<const Isa*>& Active() {
  static std::atomic<const Isa*> isa = Best();
  return isa;
}

}  // namespace

const std::vector<const Isa*>& SupportedIsas() {
  static const std::vector<const Isa*> isas = Detect();
  return isas;
}

const Isa& ActiveIsa() { return *Active(); }

bool SetIsa(std::string_view name) {
  for (const Isa* isa : SupportedIsas()) {
    if (name == isa->name) {
      Active() = isa;
      return true;
    }
  }
  return false;
}

}  // namespace jbs::cpu
