#pragma once

#include "weft/kernels/elementary.h"
#include "weft/kernels/formulas.h"

/// The elementwise functions of one tensor. A row is all that a new one needs: it becomes the op `weft::name(x)`, with
/// its sharding rule, its backward pass and its kernels for every back end.
///
/// A row gives the name, the value `y` in terms of `x`, and the gradient of x in terms of `grad`, `x` and `y`.
// clang-format off
#define WEFT_FUNCTIONS(ROW)                                                                             \
  ROW(exp,        precise_exp(x),         grad * y)                                                     \
  ROW(log,        precise_log(x),         grad / x)                                                     \
  ROW(sqrt,       sqrtf(x),               grad / (2 * y))                                               \
  ROW(rsqrt,      reciprocal_root(x),     -0.5F * grad * (y * y * y))                                   \
  ROW(tanh,       precise_tanh(x),        grad * (1 - y * y))                                           \
  ROW(sigmoid,    precise_sigmoid(x),     grad * (1 - y) * y)                                           \
  ROW(silu,       x * precise_sigmoid(x), grad * precise_sigmoid(x) * (1 + x * (1 - precise_sigmoid(x)))) \
  ROW(logsigmoid, (x < 0 ? x : 0) - log_of_one_plus(precise_exp(-fabsf(x))), grad * precise_sigmoid(-x)) \
  ROW(relu,       x < 0 ? 0 : x,          x <= 0 ? 0 : grad)                                            \
  ROW(abs,        fabsf(x),               grad * sign_of(x))                                            \
  ROW(sign,       sign_of(x),             0)
// clang-format on

namespace weft::formulas {

/// The family of those functions.
struct Function {
#define WEFT_ROW(name, value, gradient) name,
  enum class Kind { WEFT_FUNCTIONS(WEFT_ROW) count };
#undef WEFT_ROW
  static constexpr int kInputs = 1;
  Kind kind{};

  template <Kind kKind>
  WEFT_HOST_DEVICE static float at(float x) {
#define WEFT_ROW(name, value, gradient) \
  if constexpr (kKind == Kind::name) return (value);
    WEFT_FUNCTIONS(WEFT_ROW)
#undef WEFT_ROW
  }
};

/// The family of their gradients.
struct FunctionBackward {
  using Kind = Function::Kind;
  static constexpr int kInputs = 2;
  Kind kind{};

  template <Kind kKind>
  WEFT_HOST_DEVICE static float at([[maybe_unused]] float grad, float x) {
    [[maybe_unused]] const float y = Function::at<kKind>(x);
#define WEFT_ROW(name, value, gradient) \
  if constexpr (kKind == Kind::name) return (gradient);
    WEFT_FUNCTIONS(WEFT_ROW)
#undef WEFT_ROW
  }
};

}  // namespace weft::formulas
