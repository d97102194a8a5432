#pragma once

#include <cmath>

#include "weft/kernels/exponential.h"
#include "weft/runtime/dtype.h"

// Elementwise arithmetic, written once for every back end. A formula is a function object from floats to Values;
// Kernels::map loads, converts, broadcasts and stores around it. Formulas select rather than branch, so that loops
// over them vectorise.
//
// An i32 operand is converted to a float and back, unless the formula sets `kSeesIntegerBits`. It then gets and gives
// floats that have the integers' bits, so that it is exact, and an i32 output can't accumulate.

namespace weft::formulas {

template <int N>
struct Values {
  static constexpr int kCount = N;
  float value[N];
};

template <class F>
concept SeesIntegerBits = F::kSeesIntegerBits;

/// A family is many formulas with as many inputs each and one output. It has a `kind`, from an enum that ends with
/// `count`, and a function `at<kind>`. Its members share one GPU kernel, so that each adds little to the build.
template <class F>
concept Family = requires { F::Kind::count; };

template <class F, int kIndex>
struct Member {
  static constexpr int kInputs = F::kInputs;
  template <class... Floats>
  WEFT_HOST_DEVICE Values<1> operator()(Floats... inputs) const {
    return {F::template at<static_cast<typename F::Kind>(kIndex)>(inputs...)};
  }
};

/// Calls `body` with `formula`, or with the member that it names if it is a family.
template <int kIndex = 0, class F, class Body>
WEFT_HOST_DEVICE void with_member(const F& formula, const Body& body) {
  if constexpr (!Family<F>) {
    body(formula);
  } else if constexpr (kIndex + 1 == static_cast<int>(F::Kind::count)) {
    body(Member<F, kIndex>{});
  } else {
    static_cast<int>(formula.kind) == kIndex ? body(Member<F, kIndex>{}) : with_member<kIndex + 1>(formula, body);
  }
}

WEFT_HOST_DEVICE inline float sigmoid(float x) { return reciprocal(1.0F + exponential(-x)); }

struct Fill {
  static constexpr int kInputs = 0;
  float value = 0;
  WEFT_HOST_DEVICE Values<1> operator()() const { return {value}; }
};

/// Copies, converts or broadcasts, as its operands have it.
struct Identity {
  static constexpr int kInputs = 1;
  WEFT_HOST_DEVICE Values<1> operator()(float x) const { return {x}; }
};

/// The input or zero. Unlike a product with zero, it also drops NaN.
struct KeepIf {
  static constexpr int kInputs = 1;
  static constexpr bool kSeesIntegerBits = true;
  bool keep = true;
  WEFT_HOST_DEVICE Values<1> operator()(float x) const { return {keep ? x : 0.0F}; }
};

struct Affine {
  static constexpr int kInputs = 1;
  float scale = 1;
  float shift = 0;
  WEFT_HOST_DEVICE Values<1> operator()(float x) const { return {x * scale + shift}; }
};

/// a + scale * b
struct Add {
  static constexpr int kInputs = 2;
  float scale = 1;
  WEFT_HOST_DEVICE Values<1> operator()(float a, float b) const { return {a + scale * b}; }
};

struct Multiply {
  static constexpr int kInputs = 2;
  WEFT_HOST_DEVICE Values<1> operator()(float a, float b) const { return {a * b}; }
};

struct Divide {
  static constexpr int kInputs = 2;
  WEFT_HOST_DEVICE Values<1> operator()(float a, float b) const { return {a / b}; }
};

/// The gradient of the divisor.
struct DivideBackward {
  static constexpr int kInputs = 3;
  WEFT_HOST_DEVICE Values<1> operator()(float grad, float a, float b) const { return {-grad * (a / b) / b}; }
};

/// Where `when` is positive, adds one to a counter of two digits, each of which a float holds exactly.
struct CountUp {
  static constexpr int kInputs = 3;
  WEFT_HOST_DEVICE Values<2> operator()(float low, float high, float when) const {
    const float next = when > 0 ? low + 1 : low;
    const bool carries = next == 0x1p24F;
    return {carries ? 0.0F : next, carries ? high + 1 : high};
  }
};

struct SwiGlu {
  static constexpr int kInputs = 2;
  WEFT_HOST_DEVICE Values<1> operator()(float gate, float up) const { return {gate * sigmoid(gate) * up}; }
};

/// The gradients of gate and up.
struct SwiGluBackward {
  static constexpr int kInputs = 3;
  WEFT_HOST_DEVICE Values<2> operator()(float grad, float gate, float up) const {
    const float s = sigmoid(gate);
    return {grad * up * s * (1.0F + gate * (1.0F - s)), grad * gate * s};
  }
};

/// From the squared norm of the summed gradients and the number of targets that they were summed over: the norm of
/// the mean gradient, and the factor that turns the sums into clipped means. A factor of zero skips the update.
struct ClipGradients {
  static constexpr int kInputs = 2;
  float max_norm = INFINITY;
  WEFT_HOST_DEVICE Values<2> operator()(float sum_of_squares, float count) const {
    const float mean = count > 0 ? 1.0F / count : 0.0F;
    const float norm = sqrtf(sum_of_squares) * mean;
    const float clip = max_norm / (norm + 1e-6F);
    return {norm, norm < INFINITY ? mean * (clip < 1.0F ? clip : 1.0F) : 0.0F};
  }
};

/// Twice, for a weight and its copy in the compute type: the new value where `when` is positive, and else the old one.
struct AssignIf {
  static constexpr int kInputs = 3;
  WEFT_HOST_DEVICE Values<2> operator()(float value, float old, float when) const {
    const float result = when > 0 ? value : old;
    return {result, result};
  }
};

/// Advances Adam's two bias corrections, 1 - beta^step, unless the update is skipped.
struct AdamWCorrections {
  static constexpr int kInputs = 3;
  float rate1 = 0;  ///< 1 - beta1
  float rate2 = 0;  ///< 1 - beta2
  WEFT_HOST_DEVICE Values<2> operator()(float correction1, float correction2, float grad_scale) const {
    const float taken = grad_scale > 0 ? 1.0F : 0.0F;
    return {correction1 + taken * rate1 * (1.0F - correction1), correction2 + taken * rate2 * (1.0F - correction2)};
  }
};

/// The new weight, its two moments, and the weight again for its copy in the compute type.
struct AdamWUpdate {
  static constexpr int kInputs = 8;
  float rate1 = 0;
  float rate2 = 0;
  float epsilon = 0;
  float weight_decay = 0;
  float lr_scale = 1;
  WEFT_HOST_DEVICE Values<4> operator()(float weight, float grad, float mean, float variance, float lr,
                                        float grad_scale, float correction1, float correction2) const {
    const float g = grad * grad_scale;
    const float m = mean + rate1 * (g - mean);
    const float v = variance + rate2 * (g * g - variance);
    lr *= lr_scale;
    const float w = weight * (1.0F - lr * weight_decay) - lr * m / (correction1 * (sqrtf(v / correction2) + epsilon));
    const bool taken = grad_scale > 0;
    return {taken ? w : weight, taken ? m : mean, taken ? v : variance, taken ? w : weight};
  }
};

/// The new weight, its velocity, and the weight again.
struct SgdUpdate {
  static constexpr int kInputs = 5;
  float momentum = 0;
  float weight_decay = 0;
  float lr_scale = 1;
  WEFT_HOST_DEVICE Values<3> operator()(float weight, float grad, float velocity, float lr, float grad_scale) const {
    const float v = momentum * velocity + grad * grad_scale + weight_decay * weight;
    const float w = weight - lr * lr_scale * v;
    const bool taken = grad_scale > 0;
    return {taken ? w : weight, taken ? v : velocity, taken ? w : weight};
  }
};

/// Muon's new momentum, and the direction to orthogonalise, which is zero if the update is skipped.
struct MuonMomentum {
  static constexpr int kInputs = 3;
  float rate = 0;            ///< 1 - momentum
  float gradient_share = 0;  ///< Of the direction: `rate` with Nesterov's momentum, and otherwise 0.
  WEFT_HOST_DEVICE Values<2> operator()(float grad, float momentum, float grad_scale) const {
    const float g = grad * grad_scale;
    const float m = momentum + rate * (g - momentum);
    const bool taken = grad_scale > 0;
    return {taken ? m : momentum, taken ? m + gradient_share * (g - m) : 0.0F};
  }
};

/// An element of a I + b S + c S², from those of S and S² and from its place in the matrix.
struct MatrixQuadratic {
  static constexpr int kInputs = 4;
  float a = 0, b = 0, c = 0;
  WEFT_HOST_DEVICE Values<1> operator()(float s, float square, float row, float col) const {
    return {(row == col ? a : 0.0F) + b * s + c * square};
  }
};

/// The weight after a step against an orthogonalised direction, and again for its copy in the compute type.
struct MuonUpdate {
  static constexpr int kInputs = 4;
  float direction_scale = 1;
  float weight_decay = 0;
  float lr_scale = 1;
  WEFT_HOST_DEVICE Values<2> operator()(float weight, float direction, float lr, float grad_scale) const {
    lr *= lr_scale;
    const float w = grad_scale > 0 ? weight * (1.0F - lr * weight_decay) - lr * direction_scale * direction : weight;
    return {w, w};
  }
};

}  // namespace weft::formulas
