#include "weft/kernels/cpu/simd.h"

#include <cstdlib>
#include <string_view>

#include "weft/runtime/error.h"

namespace weft::detail::cpu {
namespace {

Isa detect_isa() {
#ifdef __x86_64__
  check(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"),
        "this CPU lacks AVX2 or FMA, which weft's CPU kernels need.");
  const char* variable = std::getenv("WEFT_MAX_ISA");
  const std::string_view limit = variable != nullptr ? variable : "";
  check(limit.empty() || limit == "avx2" || limit == "avx512",
        "WEFT_MAX_ISA is \"{}\"; set it to avx2 or avx512, or unset it.", limit);
  if (limit == "avx2" || !__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl")) {
    return Isa::baseline;
  }
  return limit.empty() && __builtin_cpu_supports("avx512bf16") ? Isa::avx512_bf16 : Isa::avx512;
#else
  return Isa::baseline;
#endif
}

}  // namespace

Isa isa() {
  static const Isa detected = detect_isa();
  return detected;
}

}  // namespace weft::detail::cpu
