#pragma once

#include "weft/kernels/exponential.h"

// Elementary functions that are right to a few units in the last place over the whole range of a float, infinities and
// NaN included. On the host they are plain arithmetic, which vectorises where a call of libm would not.

namespace weft::formulas {

WEFT_HOST_DEVICE inline int32_t bits_of(float x) { return __builtin_bit_cast(int32_t, x); }
WEFT_HOST_DEVICE inline float from_bits(int32_t bits) { return __builtin_bit_cast(float, bits); }

/// e^x as (1 + excess) * 2^exponent, where the excess is small.
struct SplitExponential {
  /// For x from -120 to 120.
  WEFT_HOST_DEVICE explicit SplitExponential(float x) {
    // The sum rounds to a whole number, and leaves that number in its lowest bits.
    constexpr float kShift = 0x1.8p23F;
    const float shifted = x * kLog2E + kShift, whole = shifted - kShift;
    exponent = static_cast<int16_t>(bits_of(shifted));
    // The first part of ln 2 is so short that its product is exact.
    const float r = x - whole * 0.693359375F + whole * 2.12194440e-4F;
    const float square = r * r;
    excess = r + square * ((1.0F / 2 + r * (1.0F / 6)) +
                           square * ((1.0F / 24 + r * (1.0F / 120)) + square * (1.0F / 720 + r * (1.0F / 5040))));
  }

  /// 2^n, for n from -126 to 127.
  WEFT_HOST_DEVICE static float scale(int32_t n) { return from_bits(static_cast<uint32_t>(n + 127) << 23); }

  float excess;
  int32_t exponent;
};

WEFT_HOST_DEVICE inline float precise_exp(float x) {
#ifdef __CUDA_ARCH__
  return expf(x);
#else
  x = -110.0F > x ? -110.0F : x;
  x = 90.0F < x ? 90.0F : x;
  const SplitExponential e(x);
  // Two factors reach the largest and the smallest floats, where one power of two would not.
  const int32_t half = e.exponent >> 1;
  return (1.0F + e.excess) * SplitExponential::scale(half) * SplitExponential::scale(e.exponent - half);
#endif
}

WEFT_HOST_DEVICE inline float precise_tanh(float x) {
#ifdef __CUDA_ARCH__
  return tanhf(x);
#else
  // tanh(x) = t / (t + 2) with t = e^2x - 1, which is found without cancellation.
  const float twice = 2.0F * fabsf(x);
  const SplitExponential e(20.0F < twice ? 20.0F : twice);
  const float scale = SplitExponential::scale(e.exponent), t = e.excess * scale + (scale - 1.0F);
  return copysignf(t / (t + 2.0F), x);
#endif
}

WEFT_HOST_DEVICE inline float precise_sigmoid(float x) { return 1.0F / (1.0F + precise_exp(-x)); }

/// The natural logarithm of a positive, normal x.
WEFT_HOST_DEVICE inline float logarithm(float x) {
  // x = 2^exponent * m, with m within a factor of sqrt(2) of 1, and log(m) = 2 atanh(s).
  constexpr uint32_t kRootOfHalf = 0x3f3504f3;
  const int32_t exponent = static_cast<int32_t>(bits_of(x) - kRootOfHalf) >> 23;
  const float m = from_bits(bits_of(x) - (static_cast<uint32_t>(exponent) << 23));
  const float s = (m - 1.0F) / (m + 1.0F);
  const float z = s * s;
  return static_cast<float>(exponent) * kLn2 +
         s * (2.0F + z * (2.0F / 3 + z * (2.0F / 5 + z * (2.0F / 7 + z * (2.0F / 9)))));
}

/// On the host, a denormal number counts as zero.
WEFT_HOST_DEVICE inline float precise_log(float x) {
#ifdef __CUDA_ARCH__
  return logf(x);
#else
  const float usual = logarithm(x), special = x < 0 ? NAN : x < 0x1p-126F ? -INFINITY : x;
  return ((x >= 0x1p-126F) & (x < INFINITY)) ? usual : special;
#endif
}

/// log(1 + x) for x from 0 to 1.
WEFT_HOST_DEVICE inline float log_of_one_plus(float x) {
  const float s = x / (2.0F + x), z = s * s, w = z * z;
  return s * ((2.0F + z * (2.0F / 3)) +
              w * ((2.0F / 5 + z * (2.0F / 7)) + w * ((2.0F / 9 + z * (2.0F / 11)) + w * (2.0F / 13))));
}

/// 0 for NaN, as in PyTorch.
WEFT_HOST_DEVICE inline float sign_of(float x) { return (x > 0 ? 1.0F : 0.0F) - (x < 0 ? 1.0F : 0.0F); }

}  // namespace weft::formulas
