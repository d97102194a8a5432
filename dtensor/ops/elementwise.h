#pragma once

#include "weft/dtensor/ops/number.h"

namespace weft {

/// The shapes broadcast as in NumPy, and either side may be a number. f32 and bf16 don't mix, except that a tensor with
/// no dimensions takes the other's type. An i32 takes the type of a float that it meets. Between integers the result is
/// an exact i32, except that `/` gives f32.
DTensor operator+(const TensorOrNumber& a, const TensorOrNumber& b);
DTensor operator-(const TensorOrNumber& a, const TensorOrNumber& b);
DTensor operator*(const TensorOrNumber& a, const TensorOrNumber& b);
DTensor operator/(const TensorOrNumber& a, const TensorOrNumber& b);
inline DTensor operator-(const DTensor& x) { return x * -1; }

/// x * scale + shift
DTensor affine(const OpArgument& x, float scale, float shift);
/// A replicated f32 tensor with no dimensions.
DTensor scalar(const DeviceMesh& mesh, float value);

/// Between any two types. To i32 it rounds toward zero, and the result has no gradient. Partial values are widened
/// before they are summed, and summed before they are rounded.
DTensor cast(const OpArgument& x, DType dtype);

}  // namespace weft
