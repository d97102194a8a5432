#pragma once

#include "weft/kernels/formulas.h"

// Each backward formula takes the result's gradient first.

namespace weft::formulas {

/// The standard normal distribution function and its slope, within 1e-7: Abramowitz and Stegun's formula 7.1.26.
struct NormalCdf {
  WEFT_HOST_DEVICE static Values<2> at(float x) {
    const float t = 1.0F / (1.0F + 0.231641888F * fabsf(x));
    const float bell = exponential(-0.5F * x * x);
    const float tail =
        0.5F * bell * t *
        (0.254829592F + t * (-0.284496736F + t * (1.421413741F + t * (-1.453152027F + t * 1.061405429F))));
    return {x < 0 ? tail : 1.0F - tail, 0.398942280F * bell};
  }
};

/// GPT-2's stand-in for it, (1 + tanh(u)) / 2 with u = sqrt(2 / pi) (x + 0.044715 x^3), which is sigmoid(2u).
struct TanhCdf {
  WEFT_HOST_DEVICE static Values<2> at(float x) {
    constexpr float kLinear = 1.595769122F, kCubic = kLinear * 0.044715F;
    const float s = sigmoid(x * (kLinear + kCubic * x * x));
    return {s, s * (1.0F - s) * (kLinear + 3 * kCubic * x * x)};
  }
};

template <class Cdf>
struct Gelu {
  static constexpr int kInputs = 1;
  WEFT_HOST_DEVICE Values<1> operator()(float x) const { return {{x * Cdf::at(x).value[0]}}; }
};

template <class Cdf>
struct GeluBackward {
  static constexpr int kInputs = 2;
  WEFT_HOST_DEVICE Values<1> operator()(float grad, float x) const {
    const Values<2> cdf = Cdf::at(x);
    return {grad * (cdf.value[0] + x * cdf.value[1])};
  }
};

/// From a logit, the largest of its row, and the row's sum of exp(logit - largest).
struct Softmax {
  static constexpr int kInputs = 3;
  WEFT_HOST_DEVICE Values<1> operator()(float logit, float largest, float sum) const {
    return {exponential(logit - largest) / sum};
  }
};

/// `expected` is the row's sum of grad * probability.
struct SoftmaxBackward {
  static constexpr int kInputs = 3;
  WEFT_HOST_DEVICE Values<1> operator()(float grad, float probability, float expected) const {
    return {probability * (grad - expected)};
  }
};

/// From a logit, the largest of its row, and the logarithm of the row's sum of exp(logit - largest).
struct LogSoftmax {
  static constexpr int kInputs = 3;
  WEFT_HOST_DEVICE Values<1> operator()(float logit, float largest, float log_sum) const {
    return {(logit - largest) - log_sum};
  }
};

/// `total` is the row's sum of grad.
struct LogSoftmaxBackward {
  static constexpr int kInputs = 3;
  WEFT_HOST_DEVICE Values<1> operator()(float grad, float log_probability, float total) const {
    return {grad - exponential(log_probability) * total};
  }
};

/// The largest logit and the sum of exp(logit - largest) of two parts of a row, from those of each.
struct MergeLogits {
  static constexpr int kInputs = 4;
  WEFT_HOST_DEVICE Values<2> operator()(float largest_a, float sum_a, float largest_b, float sum_b) const {
    const float largest = largest_a > largest_b ? largest_a : largest_b;
    const float origin = largest > -INFINITY ? largest : 0.0F;
    return {largest, sum_a * exponential(largest_a - origin) + sum_b * exponential(largest_b - origin)};
  }
};

}  // namespace weft::formulas
