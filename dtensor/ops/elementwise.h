#pragma once

#include "weft/dtensor/dtensor.h"

namespace weft {

/// `b` has the shape of `a`, or is a bias: a vector that is added to each row.
DTensor operator+(const DTensor& a, const DTensor& b);
DTensor operator*(const DTensor& a, const DTensor& b);

DTensor operator+(const DTensor& x, float shift);
DTensor operator*(const DTensor& x, float scale);

/// Between f32 and bf16. Partial values are widened before they are summed, and summed before they are rounded.
DTensor cast(const DTensor& x, DType dtype);

/// silu(gate) * up
DTensor swiglu(const DTensor& gate, const DTensor& up);

}  // namespace weft
