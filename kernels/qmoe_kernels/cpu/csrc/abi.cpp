#include "abi.h"

#include <string_view>

#if defined(__aarch64__)
#include <sys/auxv.h>
#endif

static thread_local std::string last_error;

void qmoe::set_error(const char* message) { last_error = message; }

QMOE_EXPORT const char* qmoe_error() { return last_error.c_str(); }

// `_ABI` in library.py. Both rise when an exported function's arguments change.
QMOE_EXPORT int qmoe_abi() { return 2; }

// Whether this CPU runs the named instruction set. Only the portable library is asked.
QMOE_EXPORT int qmoe_supports(const char* name) {
  const std::string_view isa = name;
#if defined(__x86_64__)
  const bool avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c");
  if (isa == "avx2") return avx2;
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
  if (isa == "avx512") return avx512;
  if (isa == "avx512-bf16")
    return avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi");
#elif defined(__aarch64__)
  if (isa == "neon") return true;
  if (isa == "neon-dot") return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#endif
  return isa == "portable";
}
