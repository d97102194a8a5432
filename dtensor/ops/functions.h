#pragma once

#include "weft/dtensor/ops/number.h"
#include "weft/kernels/functions.h"

namespace weft {

namespace detail {

DTensor apply_function(formulas::Function::Kind kind, const char* name, const char* backward_name, const DTensor& x);

}  // namespace detail

/// An op for each row of the table in kernels/functions.h: exp(x), log(x), sqrt(x) and so on. Of an i32 they give f32,
/// except that abs, relu and sign give i32.
#define WEFT_ROW(name, value, gradient)                                                         \
  inline DTensor name(const DTensor& x) {                                                       \
    return detail::apply_function(formulas::Function::Kind::name, #name, #name ".backward", x); \
  }
WEFT_FUNCTIONS(WEFT_ROW)
#undef WEFT_ROW

/// They broadcast and mix types as `+` does. NaN wins, and equal arguments each get half of the gradient.
DTensor maximum(const TensorOrNumber& a, const TensorOrNumber& b);
DTensor minimum(const TensorOrNumber& a, const TensorOrNumber& b);

/// Either bound may be `{}`. As in PyTorch 2.14, only elements strictly between the bounds get a gradient.
DTensor clamp(const OpArgument& x, std::optional<Number> min, std::optional<Number> max = {});

}  // namespace weft
