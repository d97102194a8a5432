#pragma once

#include "weft/dtensor/dtensor.h"

namespace weft {

/// The shapes broadcast as in NumPy. The types must agree, except that a tensor with no dimensions takes the other's.
DTensor operator+(const DTensor& a, const DTensor& b);
DTensor operator-(const DTensor& a, const DTensor& b);
DTensor operator*(const DTensor& a, const DTensor& b);
DTensor operator/(const DTensor& a, const DTensor& b);

/// x * scale + shift
DTensor affine(const DTensor& x, float scale, float shift);
/// A replicated f32 tensor with no dimensions.
DTensor scalar(const DeviceMesh& mesh, float value);

inline DTensor operator-(const DTensor& x) { return affine(x, -1, 0); }
inline DTensor operator+(const DTensor& x, float y) { return affine(x, 1, y); }
inline DTensor operator-(const DTensor& x, float y) { return affine(x, 1, -y); }
inline DTensor operator*(const DTensor& x, float y) { return affine(x, y, 0); }
inline DTensor operator/(const DTensor& x, float y) { return affine(x, 1 / y, 0); }
inline DTensor operator+(float x, const DTensor& y) { return y + x; }
inline DTensor operator-(float x, const DTensor& y) { return affine(y, -1, x); }
inline DTensor operator*(float x, const DTensor& y) { return y * x; }
inline DTensor operator/(float x, const DTensor& y) { return scalar(y.mesh(), x) / y; }

/// Between f32 and bf16. Partial values are widened before they are summed, and summed before they are rounded.
DTensor cast(const DTensor& x, DType dtype);

}  // namespace weft
