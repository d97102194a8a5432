#include "weft/kernels/cpu/simd.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <cstdlib>
#include <string_view>

#include "weft/runtime/error.h"

namespace weft::detail::cpu {
namespace {

[[maybe_unused]] std::string_view isa_limit() {
  const char* variable = std::getenv("WEFT_MAX_ISA");
  return variable != nullptr ? variable : "";
}

Isa detect_isa() {
#ifdef __x86_64__
  check(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"),
        "this CPU lacks AVX2 or FMA, which weft's CPU kernels need.");
  const std::string_view limit = isa_limit();
  const bool is_narrow = limit == "avx2" || limit == "avx_vnni";
  check(limit.empty() || is_narrow || limit == "avx512",
        "WEFT_MAX_ISA is \"{}\"; set it to avx2, avx_vnni or avx512, or unset it.", limit);
  if (is_narrow || !__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl")) {
    return Isa::baseline;
  }
  return limit.empty() && __builtin_cpu_supports("avx512bf16") ? Isa::avx512_bf16 : Isa::avx512;
#else
  return Isa::baseline;
#endif
}

bool detect_vnni() {
#ifdef __x86_64__
  if (isa() != Isa::baseline) return __builtin_cpu_supports("avx512vnni");
  // Only the newest compilers know AVX-VNNI by name.
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return isa_limit() != "avx2" && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 && (eax & bit_AVXVNNI) != 0;
#else
  return false;
#endif
}

}  // namespace

Isa isa() {
  static const Isa detected = detect_isa();
  return detected;
}

bool has_vnni() {
  static const bool detected = detect_vnni();
  return detected;
}

}  // namespace weft::detail::cpu
