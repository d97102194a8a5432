#pragma once

#include <cmath>

#include "weft/runtime/dtype.h"

namespace weft::formulas {

inline constexpr float kLog2E = 1.44269504F;
inline constexpr float kLn2 = 0.693147181F;

/// 2^x within 2e-7, relatively, from -126 to 127.5; beyond those it may be zero or infinite. On the host it is plain
/// arithmetic, which vectorises where a call of libm would not.
WEFT_HOST_DEVICE inline float power_of_two(float x) {
#ifdef __CUDA_ARCH__
  // exp2f is this instruction and three more, which only serve results below 2^-126.
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  // The sum rounds x to a whole number, and leaves that number's biased exponent in its lowest bits.
  constexpr float kShift = 0x1.8p23F + 127.0F;
  const float shifted = x + kShift;
  const float f = x - (shifted - kShift);
  // The minimax polynomial for 2^f on [-1/2, 1/2] that is exact at 0.
  const float fraction =
      1.0F + f * (0.693146978F + f * (0.240222421F + f * (0.0555073375F + f * (0.00967151286F + f * 0.00132647271F))));
  const float power = fraction * __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, shifted) << 23);
  // Choosing here takes fewer instructions than clamping x would, and the polynomial need not wait for them.
  const float bounded = x > 128.0F ? INFINITY : power;
  return x < -127.0F ? 0.0F : bounded;
#endif
}

WEFT_HOST_DEVICE inline float exponential(float x) { return power_of_two(x * kLog2E); }

/// 1 / x for x of at least 1. A GPU's exact division branches, which keeps a thread from overlapping its elements; this
/// is within two units in the last place, and zero above 2^126.
WEFT_HOST_DEVICE inline float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1.0F, x);
#else
  return 1.0F / x;
#endif
}

/// 1 / sqrt(x). On a GPU it is within two units in the last place, and doesn't branch.
WEFT_HOST_DEVICE inline float reciprocal_root(float x) {
#ifdef __CUDA_ARCH__
  return rsqrtf(x);
#else
  return 1.0F / sqrtf(x);
#endif
}

}  // namespace weft::formulas
