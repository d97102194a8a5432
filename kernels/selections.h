#pragma once

#include "weft/kernels/elementary.h"
#include "weft/kernels/formulas.h"

// Formulas that compare, choose and compute on integers. A condition is an i32 that is true unless it is 0.

namespace weft::formulas {

/// A family of functions of two arguments. Those whose names begin with `integer` take two i32, and wrap around.
struct Binary {
  enum class Kind {
    less,
    less_equal,
    equal,
    not_equal,
    maximum,  ///< NaN wins, and so it does in `minimum`.
    minimum,
    keep_if,      ///< The first argument where the second, a condition, holds, and otherwise zero.
    keep_unless,  ///< The same where it doesn't hold.
    integer_less,
    integer_less_equal,
    integer_equal,
    integer_not_equal,
    integer_maximum,
    integer_minimum,
    integer_add,
    integer_subtract,
    integer_multiply,
    integer_and,  ///< Of two conditions, as is `integer_or`.
    integer_or,
    count
  };
  static constexpr int kInputs = 2;
  static constexpr bool kSeesIntegerBits = true;
  Kind kind{};

  template <Kind kKind>
  WEFT_HOST_DEVICE static float at(float a, float b) {
    const int32_t i = bits_of(a), j = bits_of(b);
    const uint32_t u = i, v = j;
    switch (kKind) {
      case Kind::less: return from_bits(a < b);
      case Kind::less_equal: return from_bits(a <= b);
      case Kind::equal: return from_bits(a == b);
      case Kind::not_equal: return from_bits(a != b);
      case Kind::maximum: return ((a > b) | (a != a)) ? a : b;
      case Kind::minimum: return ((a < b) | (a != a)) ? a : b;
      case Kind::keep_if: return j != 0 ? a : 0.0F;
      case Kind::keep_unless: return j != 0 ? 0.0F : a;
      case Kind::integer_less: return from_bits(i < j);
      case Kind::integer_less_equal: return from_bits(i <= j);
      case Kind::integer_equal: return from_bits(i == j);
      case Kind::integer_not_equal: return from_bits(i != j);
      case Kind::integer_maximum: return from_bits(i > j ? i : j);
      case Kind::integer_minimum: return from_bits(i < j ? i : j);
      case Kind::integer_add: return from_bits(u + v);
      case Kind::integer_subtract: return from_bits(u - v);
      case Kind::integer_multiply: return from_bits(u * v);
      case Kind::integer_and: return from_bits((i != 0) & (j != 0));
      case Kind::integer_or: return from_bits((i | j) != 0);
      case Kind::count: break;
    }
    return 0;
  }
};

/// The gradient of `mine` in maximum(mine, other), and that of `other` in minimum(mine, other). Equals share it.
struct MaximumBackward {
  static constexpr int kInputs = 3;
  WEFT_HOST_DEVICE Values<1> operator()(float grad, float mine, float other) const {
    return {mine < other ? 0.0F : mine == other ? grad * 0.5F : grad};
  }
};

struct Select {
  static constexpr int kInputs = 3;
  static constexpr bool kSeesIntegerBits = true;
  WEFT_HOST_DEVICE Values<1> operator()(float condition, float a, float b) const {
    return {bits_of(condition) != 0 ? a : b};
  }
};

/// NaN stays NaN, and `high` wins if the bounds cross.
struct Clamp {
  static constexpr int kInputs = 1;
  float low = -INFINITY;
  float high = INFINITY;
  WEFT_HOST_DEVICE Values<1> operator()(float x) const {
    const float raised = low > x ? low : x;
    return {high < raised ? high : raised};
  }
};

struct ClampBackward {
  static constexpr int kInputs = 2;
  float low = -INFINITY;
  float high = INFINITY;
  WEFT_HOST_DEVICE Values<1> operator()(float grad, float x) const {
    return {((x >= low) & (x <= high)) ? grad : 0.0F};
  }
};

}  // namespace weft::formulas
